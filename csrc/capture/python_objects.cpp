#include "capture/python_objects.h"

#include <algorithm>
#include <ranges>

#include "capture/torch_objects.h"

namespace graphtrace {
namespace {

[[gnu::always_inline]] inline void prefetch_object(const void* object) {
  if (!object) return;
  __builtin_prefetch(object);
  __builtin_prefetch(static_cast<const char*>(object) + 64);
}

// What vertex() reads.
struct Fetch {
  const Heap& heap;
  [[gnu::always_inline]] void operator()(PyObject* object) const {
    prefetch_object(object);
    heap.ids.prefetch(address_of(object));
  }
};

}  // namespace

PythonObjects::PythonObjects(Heap& heap, OtherThreads others, PyObject* subject)
    : heap(heap),
      types(known_classes, heap),
      others(others),
      subject_(subject),
      torch_(make_torch_objects(*this)) {}

PythonObjects::~PythonObjects() = default;

Id PythonObjects::vertex(PyObject* object) {
  if (!object || (object != subject_ && holds_nothing(object))) return kNone;
  const Id known = heap.find(object);
  return known != kNone ? known : discover(object, types.of(object));
}

Id PythonObjects::discover(PyObject* object, TypeFacts facts) {
  if (facts.species == Species::kLeaf || !Py_REFCNT(object)) return kNone;  // 0: being destroyed
  if (facts.species == Species::kPlain && !PyObject_IS_GC(object)) return kNone;  // a static type
  if (facts.species == Species::kBytes && Py_SIZE(object) < 1024) return kNone;
  Id id = facts.species > Species::kArray ? torch_->wrapped_by(object, facts.species) : kNone;
  if (id != kNone) return id;
  const Kind kind = facts.species == Species::kArray ? Kind::kArray
                    : PyCell_Check(object)           ? Kind::kCell
                                                     : Kind::kObject;
  id = heap.add_once(kind, object, Py_REFCNT(object), object);
  heap.vertices[id].type = facts.name;
  heap.vertices[id].flags = facts.flags;
  return id;
}

void PythonObjects::walk(const std::vector<PyObject*>& tracked,
                         const std::vector<python::Frame*>& ended_frames) {
  heap.ids.reserve(tracked.size() * 5 / 4);
  heap.vertices.reserve(tracked.size() * 3);
  heap.edges.reserve(tracked.size() * 3);
  add_roots();
  for (python::Frame* frame : ended_frames | std::views::reverse) add_frame(frame);
  for_each_ahead(tracked, Fetch{heap}, [&](PyObject* object) { vertex(object); });
  python::for_each_tracked(/*frozen=*/true, [&](PyObject* object) {
    if (const Id id = vertex(object); id != kNone) heap.vertices[id].flags |= kFrozen;
  });
  for (Id id = 0; id < heap.vertices.size(); ++id) {
    if (id + 4 < heap.vertices.size()) prefetch_object(heap.vertices[id + 4].object);
    expand(id);
  }
  running_frames_.for_each([&](uint64_t frame, Id id) {
    claim_temporaries(id, reinterpret_cast<python::Frame*>(frame));
  });
  torch_->finish();
}

void PythonObjects::add_roots() {
  PyObject *name, *module;
  for (Py_ssize_t at = 0; PyDict_Next(PyImport_GetModuleDict(), &at, &name, &module);) {
    if (PyObject* dict = PyModule_Check(module) ? python::existing_dict(module) : nullptr) {
      mark_namespace(dict);
      if (const Id id = vertex(dict); id != kNone) heap.vertices[id].flags |= kRoot;
    }
  }
  for (PyThreadState* thread = PyInterpreterState_ThreadHead(PyInterpreterState_Get()); thread;
       thread = PyThreadState_Next(thread)) {
    std::vector<python::Frame*> stack;
    for (auto* frame = python::top_frame(thread); frame; frame = python::caller(frame))
      stack.push_back(frame);
    // Outermost first: of two names for one object, the analysis prefers the earlier frame's.
    for (python::Frame* frame : stack | std::views::reverse) add_frame(frame);
  }
  torch_->add_roots();
}

void PythonObjects::add_frame(python::Frame* frame) {
  if (running_frames_.find(address_of(frame))) return;
  const Id id = running_frames_[address_of(frame)] = heap.add(Kind::kFrame, frame, 0);
  heap.vertices[id].flags = kRoot;
  heap.vertices[id].type = heap.text("frame");
}

void PythonObjects::mark_namespace(PyObject* dict) {
  if (const Id id = vertex(dict); id != kNone && PyDict_Check(dict))
    heap.vertices[id].kind = Kind::kNamespace;
}

void PythonObjects::expand(Id id) {
  const Vertex self = heap.vertices[id];
  if (self.kind == Kind::kFrame)
    return expand_frame(id, static_cast<python::Frame*>(const_cast<void*>(self.address)));
  if (self.object) expand_object(id, static_cast<PyObject*>(self.object));
  if (self.object != self.address) torch_->expand(id);
}

void PythonObjects::expand_object(Id id, PyObject* object) {
  // A running frame is a root of its own, whichever object it lies in.
  if (python::Frame* frame = python::frame_inside(object))
    if (running_frames_.find(address_of(frame))) return;
  if (PyFunction_Check(object)) mark_namespace(PyFunction_GET_GLOBALS(object));

  // torch's tp_traverse also reports what the C++ object owns. Those edges are added by name.
  const Species species = types.of(object).species;
  native_referents_.clear();
  if (PyTypeObject* native_type = torch_->native_type(object, species))
    traverse(native_type, object, [&](PyObject* target) { native_referents_.push_back(target); });

  leaves_.clear();
  if (PyObject_IS_GC(object)) {
    referents_.clear();
    traverse(Py_TYPE(object), object, [&](PyObject* target) { referents_.push_back(target); });
    for_each_ahead(referents_, Fetch{heap}, [&](PyObject* target) {
      if (auto native = std::ranges::find(native_referents_, target);
          native != native_referents_.end())
        *native = nullptr;
      else if (const Id found = vertex(target); found != kNone)
        heap.connect(id, found, Link::kUnnamed, 0, Sight::kSeen);
      else
        leaves_.push_back(target);
    });
  }
  if (species == Species::kArray) expand_array(id, object);
  if (species > Species::kArray)
    torch_->expand_wrapper(id, object, species);
  else if (on_expanded)
    on_expanded(id, object, leaves_);
}

void PythonObjects::expand_array(Id id, PyObject* object) {
  const NumpyArray& array = NumpyArray::of(object);
  if (array.base) heap.connect(id, vertex(array.base), Link::kPart, heap.text("base"));
  if (array.descriptor->kind != 'O' || !array.owns_data()) return;
  auto** items = reinterpret_cast<PyObject**>(array.data);
  const Link link = array.dimensions == 1 ? Link::kIndex : Link::kItem;
  for (int64_t at = 0, size = array.size(); at < size; ++at) {
    const Id item = vertex(items[at]);
    heap.connect(id, item, link, link == Link::kIndex ? static_cast<int32_t>(at) : 0);
    if (item == kNone) leaves_.push_back(items[at]);
  }
}

void PythonObjects::expand_frame(Id id, python::Frame* frame) {
  mark_namespace(python::globals(frame));
  const auto own = [&](PyObject* target) { heap.connect(id, vertex(target), Link::kUnnamed); };
  for (int at = 0; at < python::code(frame)->co_nlocalsplus; ++at)
    own(python::owned_local(frame, at));
  own(python::function(frame));
  own(python::locals_dict(frame));
  own(python::frame_object(frame));
}

// A slot of the value stack is believed only if it explains a reference that nothing else does.
void PythonObjects::claim_temporaries(Id id, python::Frame* frame) {
  const python::ValueStack stack = python::value_stack(frame);
  for (const void* slot : stack.slots) {
    const Id target = heap.find(slot);
    if (target == kNone || heap.vertices[target].unseen <= 0) continue;
    auto* object = static_cast<PyObject*>(heap.vertices[target].object);
    if (object != slot) continue;
    // What a loop or a comprehension keeps there. Other slots may be left from earlier statements.
    const bool is_lasting =
        PyIter_Check(object) || PyMethod_Check(object) || PyList_CheckExact(object) ||
        PyDict_CheckExact(object) ||
        (PY_MINOR_VERSION >= 15 && PyTuple_CheckExact(object));  // needs no iterator
    if (!stack.depth_known && !is_lasting) continue;
    // Such as `total` during `total += step()`, which is no second owner to a programmer.
    if (heap.vertices[target].kind == Kind::kTensor && Py_REFCNT(object) > 1)
      --heap.vertices[target].unseen;
    else
      heap.connect(id, target, Link::kInner, heap.text("temporary"));
  }
}

}  // namespace graphtrace
