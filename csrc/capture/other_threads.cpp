#include "capture/other_threads.h"

#include <pthread.h>

#include <algorithm>
#include <chrono>
#include <fstream>
#include <string>
#include <thread>
#include <utility>
#include <vector>

#include "support/clock.h"

namespace graphtrace {
namespace {

using namespace std::chrono_literals;

destructor real_tensor_dealloc;
int running_destructors = 0;  // under the GIL

void on_tensor_dealloc(PyObject* tensor) {
  ++running_destructors;
  real_tensor_dealloc(tensor);
  if (running_destructors) --running_destructors;  // a fork may have reset it
}

bool is_running(unsigned long thread) {
  std::string status;
  std::getline(std::ifstream("/proc/self/task/" + std::to_string(thread) + "/stat"), status);
  const size_t name_end = status.rfind(')');
  // D is a page fault, in the middle of whatever the thread was doing.
  return name_end != status.npos && (status[name_end + 2] == 'R' || status[name_end + 2] == 'D');
}

}  // namespace

void count_tensor_destructors(PyTypeObject* tensor) {
  real_tensor_dealloc = std::exchange(tensor->tp_dealloc, on_tensor_dealloc);
  pthread_atfork(nullptr, nullptr, [] { running_destructors = 0; });
}

void wait_for_tensor_destructors(double most_seconds) {
  const double deadline = seconds() + most_seconds;
  while (running_destructors && seconds() < deadline) {
    PyThreadState* thread = PyEval_SaveThread();
    std::this_thread::sleep_for(50us);
    PyEval_RestoreThread(thread);
  }
}

OtherThreads wait_for_other_threads(double most_seconds) {
  std::vector<unsigned long> others;  // autograd's device threads have a thread state too
  for (PyThreadState* thread = PyInterpreterState_ThreadHead(PyInterpreterState_Get()); thread;
       thread = PyThreadState_Next(thread))
    if (thread != PyThreadState_Get()) others.push_back(thread->native_thread_id);
  const bool destroying = running_destructors;
  if (others.empty()) return {false, true, destroying};

  const double deadline = seconds() + most_seconds;
  // Twice in a row, because one thread may have just woken another.
  for (int quiet = 0; (quiet = std::ranges::any_of(others, is_running) ? 0 : quiet + 1) < 2;) {
    if (seconds() > deadline) return {true, false, destroying};
    std::this_thread::sleep_for(200us);
  }
  return {true, true, destroying};
}

}  // namespace graphtrace
