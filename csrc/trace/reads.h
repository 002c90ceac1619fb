// Notes which blocks are read again, which is what tells a replay buffer from a leak.
#pragma once

#include <cstdint>

namespace graphtrace::reads {

// From then on, every torch.cat and torch.stack of three or more tensors counts as reading them.
void install();

// Also notes the inputs of all other ops, until this many ops have run. That slows them down.
void sample(int64_t ops);

}  // namespace graphtrace::reads
