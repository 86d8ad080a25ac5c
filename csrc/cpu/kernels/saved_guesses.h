// The last step of a recurrent layer's kernel, when some of its tokens are guesses.
#pragma once

#include "cpu/schedule/parallel.h"
#include "ops/guessed_rows.h"

namespace catlass::cpu {

inline void save_guesses(const GuessedRows* guesses, const Executor& executor) {
  if (!guesses) return;
  const int lanes = lanes_for_elements(executor, guesses->count() * guesses->width());
  for_each_item(executor, lanes, guesses->count(), [&](int, int64_t guess) { guesses->save(guess); });
}

}  // namespace catlass::cpu
