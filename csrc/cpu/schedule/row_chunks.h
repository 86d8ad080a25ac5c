// A schedule for several steps in a row, none of which mixes rows.
#pragma once

#include <functional>

#include "core/executor.h"

namespace catlass::cpu {

// Calls steps(rows, executor) on ranges that cover the rows. With enough rows, each thread takes whole chunks
// through all steps by itself, so that it waits for no other, and finds each step's input in its own cache.
// With few, all threads share each step, so that each weight is read once.
void for_row_chunks(const Executor& executor, int64_t rows,
                    const std::function<void(Range rows, const Executor& executor)>& steps);

}  // namespace catlass::cpu
