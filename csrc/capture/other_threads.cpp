#include "capture/other_threads.h"

#include <Python.h>

#include <algorithm>
#include <chrono>
#include <fstream>
#include <string>
#include <thread>
#include <vector>

namespace graphtrace {
namespace {

using namespace std::chrono_literals;

bool is_running(unsigned long thread) {
  std::string status;
  std::getline(std::ifstream("/proc/self/task/" + std::to_string(thread) + "/stat"), status);
  const size_t name_end = status.rfind(')');
  return name_end != status.npos && status.compare(name_end, 3, ") R") == 0;
}

}  // namespace

OtherThreads wait_for_other_threads() {
  std::vector<unsigned long> others;  // autograd's device threads have a thread state too
  for (PyThreadState* thread = PyInterpreterState_ThreadHead(PyInterpreterState_Get()); thread;
       thread = PyThreadState_Next(thread))
    if (thread != PyThreadState_Get()) others.push_back(thread->native_thread_id);
  if (others.empty()) return {false, true};

  const auto deadline = std::chrono::steady_clock::now() + 500ms;
  // Twice in a row, because one thread may have just woken another.
  for (int quiet = 0; (quiet = std::ranges::any_of(others, is_running) ? 0 : quiet + 1) < 2;) {
    if (std::chrono::steady_clock::now() > deadline) return {true, false};
    std::this_thread::sleep_for(200us);
  }
  return {true, true};
}

}  // namespace graphtrace
