# Driven by graphtrace/runtime/native/build.py, which passes the paths of the running Python and torch.
# Not find_package(Torch): with a CUDA wheel it demands a CUDA toolkit, and we need none.
cmake_minimum_required(VERSION 3.20)
project(graphtrace LANGUAGES CXX)

set(PYTHON_EXECUTABLE "" CACHE FILEPATH "The Python that will load the extension")
set(PYTHON_INCLUDE "" CACHE STRING "The folders of its headers")
set(TORCH_DIR "" CACHE PATH "The folder of the torch package")
set(TORCH_INCLUDE "" CACHE PATH "The folder of its headers, which conda keeps elsewhere")
set(TORCH_CXX11_ABI 1 CACHE STRING "torch._C._GLIBCXX_USE_CXX11_ABI")
set(CUDA_INCLUDE "" CACHE STRING "The folders of the CUDA runtime's headers, if any")

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_SKIP_RPATH ON) # torch is loaded first, and a cache must work after it is moved

set(functions_h "${TORCH_INCLUDE}/torch/csrc/autograd/generated/Functions.h")
add_custom_command(
  OUTPUT saved_fields.cpp
  COMMAND "${PYTHON_EXECUTABLE}" "${PROJECT_SOURCE_DIR}/csrc/compat/saved_fields.py"
          "${functions_h}" saved_fields.cpp
  DEPENDS csrc/compat/saved_fields.py "${functions_h}"
  VERBATIM)

# The slowest files come first, so that two cores finish together.
add_library(extension MODULE
  csrc/capture/torch_objects.cpp
  saved_fields.cpp
  csrc/trace/torch_hooks.cpp
  csrc/module.cpp
  csrc/trace/cuda_hooks.cpp
  csrc/trace/reads.cpp
  csrc/capture/buffers.cpp
  csrc/capture/capture.cpp
  csrc/capture/circumstances.cpp
  csrc/capture/copy.cpp
  csrc/capture/edge_names.cpp
  csrc/capture/here.cpp
  csrc/capture/module_paths.cpp
  csrc/capture/public_names.cpp
  csrc/capture/other_threads.cpp
  csrc/capture/python_objects.cpp
  csrc/capture/python_types.cpp
  csrc/compat/python.cpp
  csrc/host/figures.cpp
  csrc/host/fold.cpp
  csrc/host/kernel.cpp
  csrc/host/sizes.cpp
  csrc/profile/lines.cpp
  csrc/profile/variables.cpp
  csrc/trace/elf.cpp
  csrc/trace/event_log.cpp
  csrc/trace/native_stack.cpp
  csrc/trace/python_stack.cpp
  csrc/trace/sites.cpp
  csrc/trace/steps.cpp
  csrc/trace/tags.cpp
  csrc/trace/tracer.cpp
  csrc/watch/agent.cpp
  csrc/watch/captures.cpp
  csrc/watch/endings.cpp
  csrc/watch/facts.cpp
  csrc/watch/frames.cpp
  csrc/watch/links.cpp
  csrc/watch/watch.cpp)
set_target_properties(extension PROPERTIES PREFIX "")

target_include_directories(extension PRIVATE csrc)
target_include_directories(extension SYSTEM PRIVATE ${PYTHON_INCLUDE} "${TORCH_INCLUDE}"
                           "${TORCH_DIR}/include")
target_compile_definitions(extension PRIVATE NDEBUG _GLIBCXX_USE_CXX11_ABI=${TORCH_CXX11_ABI})
target_compile_options(extension PRIVATE -O2 -fno-plt -Wall -Wextra)
target_link_directories(extension PRIVATE "${TORCH_DIR}/lib")
target_link_libraries(extension PRIVATE c10 torch_cpu torch_python ${CMAKE_DL_LIBS})

# For csrc/compat/torch.h, which copies the head of this class.
file(READ "${TORCH_INCLUDE}/ATen/functorch/TensorWrapper.h" wrapper_h)
string(REGEX MATCH "private:[^;]*const override;[ \n]*Tensor value_;" wrapper_head "${wrapper_h}")
string(LENGTH "${wrapper_head}" length)
target_compile_definitions(extension PRIVATE GRAPHTRACE_WRAPPER_STARTS_WITH_VALUE=$<BOOL:${length}>)

# These read torch's private fields, whose accessors have side effects.
set_property(SOURCE csrc/capture/torch_objects.cpp csrc/trace/torch_hooks.cpp csrc/trace/reads.cpp
             APPEND PROPERTY COMPILE_OPTIONS -fno-access-control)
set_property(SOURCE csrc/compat/python.cpp csrc/trace/tracer.cpp
             APPEND PROPERTY COMPILE_DEFINITIONS Py_BUILD_CORE)
set_property(SOURCE saved_fields.cpp APPEND PROPERTY COMPILE_OPTIONS -O0 -Wno-invalid-offsetof)
set_property(SOURCE csrc/module.cpp APPEND PROPERTY COMPILE_OPTIONS -O1)

if(CUDA_INCLUDE)
  target_compile_definitions(extension PRIVATE GRAPHTRACE_CUDA)
  target_include_directories(extension SYSTEM PRIVATE ${CUDA_INCLUDE})
  target_link_libraries(extension PRIVATE c10_cuda)
endif()
