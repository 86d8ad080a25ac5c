#include "guessing/head.h"

#include "platform/thread_pool.h"
#include "registry/kernels.h"

namespace catlass::guessing {
namespace {

// The threads that run the model's steps, and are still awake between two of them.
class OwnThreads final : public Executor {
 public:
  explicit OwnThreads(int threads) : threads_(threads) {}
  int threads() const override { return threads_; }
  void run(const ParallelStep& step) const override { run_on_own_threads(step); }

 private:
  int threads_;
};

template <class Family>
std::unique_ptr<Family> default_kernel(const Options& options) {
  return cpu::kernels(Of<Family>()).front().create(options);
}

WeightPtr pack(const WeightPacker& packer, const Tables& tables, const std::string& name, int64_t n,
               int64_t k) {
  const Tensor& codes = tables.get(name, DType::kUint8, {n, -1, -1});
  const Tensor& scales = tables.get(name + ".scales", DType::kFloat32, {n, 1});
  return packer.pack(view_rotated_weight(k, codes, scales), Lifetime::kConstant);
}

Tensor tensor_of(std::span<const float> values, const Shape& shape) {
  return {DType::kFloat32, shape, values.data()};
}

}  // namespace

Head::Head(const Tables& tables, int64_t vocabulary, int64_t hidden_size, const Options& options)
    : threads_(options.threads),
      linear_(default_kernel<LinearKernel>(options)),
      embedding_(default_kernel<EmbeddingKernel>(options)),
      tokens_(tables.tokens("head.tokens", vocabulary)),
      indices_(vocabulary, static_cast<int32_t>(tokens_.size())),
      hidden_mean_(tables.floats("head.hidden_mean", {hidden_size})),
      hidden_scales_(tables.floats("head.hidden_scales", {hidden_size})),
      output_bias_(tables.floats("head.output_bias", {std::ssize(tokens_)})) {
  const int64_t known = std::ssize(tokens_);
  for (int32_t index = 0; index < known; ++index) indices_[tokens_[index]] = index;
  const auto sizes = tables.copy<int32_t>("head.sizes", DType::kInt32, {3});
  const int64_t state = sizes[0];
  const int64_t embedding = sizes[1];
  const int64_t width = sizes[2];
  if (std::min({known, state, embedding, width}) < 1)
    fail("'head.sizes' and 'head.tokens' leave the head empty");
  input_bias_ = tables.floats("head.input_bias", {state + width});
  embeddings_ = pack(*embedding_, tables, "head.embeddings", known + 1, embedding);
  first_ = pack(*linear_, tables, "head.first", state + width, hidden_size + embedding);
  later_ = pack(*linear_, tables, "head.later", state + width, state + embedding);
  down_ = pack(*linear_, tables, "head.down", state, width);
  output_ = pack(*linear_, tables, "head.output", known, state);
}

std::vector<float> Head::first_states(std::span<const float> hidden_states,
                                      std::span<const int32_t> tokens) const {
  std::vector<float> standard(hidden_states.size());
  for (size_t start = 0; start < standard.size(); start += hidden_mean_.size()) {
    for (size_t i = 0; i < hidden_mean_.size(); ++i)
      standard[start + i] = (hidden_states[start + i] - hidden_mean_[i]) * hidden_scales_[i];
  }
  return advance(first_, standard, tokens);
}

std::vector<float> Head::later_states(std::span<const float> states, std::span<const int32_t> tokens) const {
  return advance(later_, states, tokens);
}

std::vector<float> Head::logits(std::span<const float> states) const {
  return multiply(states, output_, tensor_of(output_bias_, {output_->n}), {});
}

std::vector<float> Head::advance(const WeightPtr& weight, std::span<const float> before,
                                 std::span<const int32_t> tokens) const {
  const int64_t rows = std::ssize(tokens);
  const int64_t before_size = weight->k - embeddings_->k;
  std::vector<float> x(rows * weight->k);
  for (int64_t row = 0; row < rows; ++row) {
    float* next = std::ranges::copy(before.subspan(row * before_size, before_size), &x[row * weight->k]).out;
    const Tensor index = {DType::kInt32, {1}, &indices_[tokens[row]]};
    embedding_->run({.ids = index, .table = embeddings_.get(), .y = next}, OwnThreads(1));
  }
  const std::vector<float> both = multiply(x, weight, tensor_of(input_bias_, {weight->n}), {});
  std::vector<float> direct, wide;
  for (auto row = both.begin(); row != both.end(); row += weight->n) {
    direct.insert(direct.end(), row, row + state_size());
    wide.insert(wide.end(), row + state_size(), row + weight->n);
  }
  for (float& value : wide) value = std::max(value, 0.f);
  return multiply(wide, down_, {}, tensor_of(direct, {rows, state_size()}));
}

std::vector<float> Head::multiply(std::span<const float> x, const WeightPtr& weight, const Tensor& bias,
                                  const Tensor& residual) const {
  const int64_t rows = std::ssize(x) / weight->k;
  std::vector<float> y(rows * weight->n);
  LinearArgs args;
  args.x = tensor_of(x, {rows, weight->k});
  args.parts = std::span(&weight, 1);
  args.bias = bias;
  args.residual = residual;
  args.compute = Compute::kInt8;
  args.y = y.data();
  linear_->run(args, OwnThreads(threads_));
  return y;
}

}  // namespace catlass::guessing
