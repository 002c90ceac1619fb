// CPython releases a frame's object before it clears the locals. If a traceback has the object, it
// takes the locals over. Either way they are still there when the object dies.
#include "watch/frames.h"

#include <frameobject.h>

#include <unordered_map>

#include "trace/piles.h"

namespace graphtrace::frames {
namespace {

struct Watched {
  tracer::Counters then;
  bool is_outermost = false;
  Ref<Site> pile{};
  int64_t pile_weight = 0;
};

// By frame object, borrowed. Entries hold a site, so they change under tracer_lock too.
auto& watched = *new std::unordered_map<PyObject*, Watched>;
destructor real_frame_dealloc;
void (*listener)(const Exit&);

void report_exit(PyObject* object) {
  const auto found = watched.find(object);
  if (found == watched.end()) return;
  std::unique_lock lock(tracer_lock);
  const auto& [then, is_outermost, pile, pile_weight] = found->second;
  const int64_t weight = pile ? piles::weight(*pile.get()) : 0;
  const bool has_grown =
      pile && (8 * weight >= 9 * pile_weight || weight >= pile->uncaptured_alarm_weight);
  const Exit exit{python::frame_inside(object), is_outermost, bool(pile), has_grown, then};
  watched.erase(found);
  lock.unlock();
  listener(exit);
}

// The real function limits its recursion only while it is the type's own, so this one has to.
void on_frame_dealloc(PyObject* object) {
  PyObject_GC_UnTrack(object);
  Py_TRASHCAN_BEGIN(object, on_frame_dealloc);
  if (!watched.empty()) report_exit(object);
  real_frame_dealloc(object);
  Py_TRASHCAN_END;
}

bool is_users_function(PyObject* object) {
  const PyCodeObject* code = python::code(python::frame_inside(object));
  // Not a comprehension or a lambda.
  return code->co_flags & CO_OPTIMIZED && !python::utf8(code->co_name).starts_with('<') &&
         author_of(python::utf8(code->co_filename)) == Author::kUser;
}

bool is_worker_loop(PyObject* object) {
  return python::utf8(python::code(python::frame_inside(object))->co_name) == "_worker_loop";
}

void watch_thread(PyThreadState* thread, bool (*is_wanted)(PyObject*), Site* pile,
                  const tracer::Counters& now) {
  Watched* outermost = nullptr;
  for (PyFrameObject* frame = PyThreadState_GetFrame(thread); frame;) {
    auto* object = reinterpret_cast<PyObject*>(frame);
    if (is_wanted(object)) {
      Locked locked(tracer_lock);
      outermost = &watched.try_emplace(object, Watched{now}).first->second;
      if (pile) {
        outermost->pile = pile;
        outermost->pile_weight = piles::weight(*pile);
      }
    }
    frame = PyFrame_GetBack(frame);
    Py_DECREF(object);  // its running frame keeps it
  }
  if (outermost) outermost->is_outermost = true;
}

}  // namespace

void install(void (*on_exit)(const Exit&)) {
  listener = on_exit;
  real_frame_dealloc = std::exchange(PyFrame_Type.tp_dealloc, on_frame_dealloc);
}

void watch_running(Which which, Site* pile) {
  const auto is_wanted = which == Which::kWorkerLoop ? is_worker_loop : is_users_function;
  const tracer::Counters now = tracer::counters();
  const bool collecting = PyGC_Disable();  // making a frame object could start a collection
  for (PyThreadState* thread = PyInterpreterState_ThreadHead(PyInterpreterState_Get()); thread;
       thread = PyThreadState_Next(thread))
    watch_thread(thread, is_wanted, pile, now);
  if (collecting) PyGC_Enable();
}

void forget() {
  Locked locked(tracer_lock);
  watched.clear();
}

}  // namespace graphtrace::frames
