// Says which rows of a step have which LoRA.
#pragma once

#include <cstdint>
#include <memory>

namespace catlass {

class Lora;

// Some consecutive tokens of a step. The nodes after the last mixer see only the `output_rows` last of each
// sequence's tokens.
struct LoraSpan {
  std::shared_ptr<const Lora> lora;  // null for the model as it is
  int64_t tokens;
  int64_t output_rows;
};

}  // namespace catlass
