// What the Python module calls in the plugin library. Private: it changes with every release.
//
// One compiler builds both sides, so they may read each other's C++ objects. But each may have its own copy
// of the C++ runtime, so no exception crosses, and memory is freed by the side that allocated it.
#pragma once

#include <functional>
#include <map>
#include <memory>
#include <span>
#include <tuple>

#include "guessing/query.h"
#include "nodes/lora_span.h"
#include "platform/export.h"
#include "quantizing/block_rounding.h"
#include "registry/user_kernels.h"
#include "sampling/sampler.h"

namespace catlass {
class SessionRecord;
class StepPlan;
namespace guessing {
class Guesser;
class History;
}  // namespace guessing
}  // namespace catlass

// A function that can fail returns true and gives this its result, or returns false and gives it the error.
using CatlassReply = const std::function<void(std::string_view text)>&;
using CatlassOptions = std::map<std::string, std::string>;
using CatlassRecord = std::shared_ptr<catlass::SessionRecord>;
using CatlassSampler = std::shared_ptr<catlass::sampling::Sampler>;
using CatlassGuesser = std::shared_ptr<catlass::guessing::Guesser>;
using CatlassHistory = std::shared_ptr<catlass::guessing::History>;
using CatlassLora = std::shared_ptr<catlass::Lora>;
using CatlassPlan = std::shared_ptr<catlass::StepPlan>;

// dtype is ONNX's number, or 0 for an input or output that is left out.
struct CatlassTensor {
  int dtype;
  std::span<const int64_t> sizes;
  const void* data;
};

// The member that suits the attribute's type is read; a single integer is a list of one.
using CatlassAttribute = std::tuple<std::vector<int64_t>, float, std::string>;

// One run of one of our ops, with every attribute and output in the schema's order.
struct CatlassOpCall {
  std::string_view type;
  std::span<const CatlassTensor> inputs;
  std::span<const CatlassAttribute> attributes;
  std::span<const int> output_types;
  std::function<void*(size_t index, std::span<const int64_t> sizes)> allocate;  // may return null
};

// Receives the largest of a row's logits, and tokens with their scores. Unless the first is finite, there are
// none.
using CatlassTokens = const std::function<void(float largest, std::span<const catlass::sampling::Scored>)>&;

// JSON: the version, the instruction sets, the options, and each op's schema and kernels.
CATLASS_EXPORT bool catlass_describe(CatlassReply reply);
// JSON: the op type and the name of each kernel in the options' library, and the tuning file's signatures and
// nodes.
CATLASS_EXPORT bool catlass_check_options(CatlassReply reply, const CatlassOptions& options);
// The kernel that the options' rules give a node, or nothing.
CATLASS_EXPORT bool catlass_rule_for(CatlassReply reply, const CatlassOptions& options,
                                     const std::string& op_type, const std::string& node_name);
CATLASS_EXPORT bool catlass_register_kernel(CatlassReply reply, const std::string& op_type,
                                            const std::string& name, catlass::KernelBuilder builder);
CATLASS_EXPORT bool catlass_register_backend(CatlassReply reply, const std::string& name,
                                             catlass::KernelBuilder builder);
CATLASS_EXPORT bool catlass_run_op(CatlassReply reply, const CatlassOptions& options,
                                   const CatlassOpCall& request);
// JSON: the default number of threads, and the memory that the process may use. `root` holds /proc and /sys.
CATLASS_EXPORT bool catlass_resources(CatlassReply reply, const std::string& root);
// JSON: the measured read bandwidth and arithmetic peaks.
CATLASS_EXPORT bool catlass_measure_limits(CatlassReply reply, const std::string& isa, int threads);

// These hand on the functions of platform/system.h. catlass_give_back frees the pages that lie wholly within.
CATLASS_EXPORT bool catlass_own_library(CatlassReply reply);
CATLASS_EXPORT void catlass_enforce_sigterm(unsigned seconds);
CATLASS_EXPORT uint8_t* catlass_map_memory(int64_t bytes, int page_size);
CATLASS_EXPORT void catlass_unmap_memory(uint8_t* start, int64_t bytes);
CATLASS_EXPORT bool catlass_give_back(CatlassReply reply, uint8_t* first, uint8_t* end);
CATLASS_EXPORT bool catlass_try_lock(CatlassReply reply, const std::string& path, intptr_t& lock);
CATLASS_EXPORT void catlass_unlock(intptr_t lock);

CATLASS_EXPORT bool catlass_record_create(CatlassReply reply, CatlassRecord& record);
// Sessions that this thread creates write to `record`, until it is called again; null stops that.
CATLASS_EXPORT void catlass_record_select(const CatlassRecord& record);
CATLASS_EXPORT bool catlass_record_read(CatlassReply reply, const CatlassRecord& record);

// These hand on the methods of sampling/sampler.h.
CATLASS_EXPORT bool catlass_sampler_create(CatlassReply reply, const catlass::sampling::Settings& settings,
                                           std::span<const int64_t> prompt, const std::string& isa,
                                           CatlassSampler& sampler);
CATLASS_EXPORT bool catlass_sampler_choose(CatlassReply reply, const CatlassSampler& sampler,
                                           std::span<const float> logits, std::span<const uint8_t> allowed,
                                           int64_t position, int64_t count, CatlassTokens receive);
CATLASS_EXPORT bool catlass_sampler_add(CatlassReply reply, const CatlassSampler& sampler, int64_t token);
// The log-probabilities of the `count` likeliest tokens, and then that of `token`.
CATLASS_EXPORT bool catlass_log_probabilities(CatlassReply reply, std::span<const float> logits,
                                              int32_t token, int64_t count, const std::string& isa,
                                              CatlassTokens receive);

// These hand on the functions of guessing/guesser.h. The tensors need not outlive the first call.
CATLASS_EXPORT bool catlass_guesser_create(CatlassReply reply,
                                           const std::map<std::string, CatlassTensor>& tensors,
                                           int64_t vocabulary, int64_t hidden_size,
                                           const CatlassOptions& options, CatlassGuesser& guesser);
// Adds the new tokens to the history first, which it creates if that is null.
CATLASS_EXPORT bool catlass_guesser_guess(
    CatlassReply reply, const CatlassGuesser& guesser, CatlassHistory& history,
    std::span<const int32_t> new_tokens, const catlass::guessing::Query& query,
    const std::function<void(const catlass::guessing::Guess&)>& receive);
CATLASS_EXPORT bool catlass_guesser_examples(CatlassReply reply, const CatlassGuesser& guesser,
                                             std::span<const int32_t> prompt, std::span<const int32_t> answer,
                                             std::span<const float> hidden_states,
                                             const catlass::guessing::Examples& examples);

// These hand on the functions of nodes/lora.h. The tensors need not outlive the call.
struct CatlassLoraPart {
  int64_t first_rank;
  CatlassTensor up;
};
CATLASS_EXPORT bool catlass_lora_create(CatlassReply reply, const std::string& isa, CatlassLora& lora);
CATLASS_EXPORT bool catlass_lora_add(CatlassReply reply, const CatlassLora& lora, const std::string& node,
                                     int64_t k, const CatlassTensor& down, const CatlassTensor& down_scales,
                                     std::span<const CatlassLoraPart> parts);
CATLASS_EXPORT void catlass_lora_select(std::span<const catlass::LoraSpan> spans);

CATLASS_EXPORT void catlass_round_block(const catlass::quantizing::BlockRounding& block);

// A step plan of the session that `record` belongs to. If the graph allows no plan, the error says why.
CATLASS_EXPORT bool catlass_plan_create(CatlassReply reply, const CatlassRecord& record,
                                        std::span<const std::string> inputs,
                                        std::span<const std::string> outputs, CatlassPlan& plan);
CATLASS_EXPORT bool catlass_plan_bind(CatlassReply reply, const CatlassPlan& plan, bool is_output,
                                      size_t index, const CatlassTensor& given);
CATLASS_EXPORT bool catlass_plan_run(CatlassReply reply, const CatlassPlan& plan);
// JSON: the members of StepCounts.
CATLASS_EXPORT bool catlass_plan_counts(CatlassReply reply, const CatlassPlan& plan);
