#include "nodes/lora.h"

#include "cpu/isa.h"
#include "registry/kernels.h"

namespace catlass {
namespace {

thread_local std::span<const LoraSpan> selected;

// A node has a row for each token, or for each that gets outputs. If the counts are equal, so are the rows.
int64_t LoraSpan::* row_count_for(int64_t rows) {
  int64_t tokens = 0;
  int64_t output_rows = 0;
  for (const LoraSpan& span : selected) {
    tokens += span.tokens;
    output_rows += span.output_rows;
  }
  if (rows != tokens && rows != output_rows)
    fail("x has ", rows, " rows, but the step's adapters are for ", tokens, " or ", output_rows);
  return rows == tokens ? &LoraSpan::tokens : &LoraSpan::output_rows;
}

}  // namespace

void select_loras(std::span<const LoraSpan> spans) { selected = spans; }
std::span<const LoraSpan> selected_loras() { return selected; }

Lora::Lora(const Options& options)
    : tiles_(cpu::tiles_for(options.isa)), kernel_(create_kernel<LinearKernel>("auto", options)) {}

void Lora::add(LoraKey node, int64_t k, const Tensor& down, const Tensor& down_scales,
               std::span<const GivenPart> parts) {
  if (find(node)) fail("the node has two updates");
  if (parts.size() > LinearArgs::kMostParts) fail("the update has ", parts.size(), " parts");
  const WeightView view =
      down_scales ? view_blocked_weight({down.shape[0], k, 8, kActivationGroup}, down, down_scales, {})
                  : view_matrix(down, /*k_first=*/false);
  Update update = {kernel_->pack(view, Lifetime::kConstant), {}};
  for (size_t index = 0; index < parts.size(); ++index) {
    const GivenPart& part = parts[index];
    if (!part.up) continue;
    const WeightView up = view_matrix(part.up, /*k_first=*/false);
    if (part.first_rank < 0 || part.first_rank + up.k > view.n)
      fail("a part's ranks are not among the update's");
    update.parts[index] = {part.first_rank, std::make_unique<cpu::Panels>(up, Lifetime::kConstant)};
  }
  const auto place = std::ranges::lower_bound(nodes_, node) - nodes_.begin();
  nodes_.insert(nodes_.begin() + place, node);
  updates_.insert(updates_.begin() + place, std::move(update));
}

const Lora::Update* Lora::find(LoraKey node) const {
  const auto found = std::ranges::lower_bound(nodes_, node);
  return found != nodes_.end() && *found == node ? &updates_[found - nodes_.begin()] : nullptr;
}

LoraTerm::LoraTerm(LoraKey node, const Tensor& x, Compute compute, const Executor& executor) {
  const auto row_count = row_count_for(x.shape.rows());
  Range rows;
  int64_t low_floats = 0;
  for (const LoraSpan& span : selected) {
    rows = {rows.end, rows.end + span.*row_count};
    const Lora::Update* update = span.lora && !rows.empty() ? span.lora->find(node) : nullptr;
    if (!update) continue;
    groups_.push_back({*span.lora, *update, rows, low_floats});
    low_floats += rows.size() * update->down->n;
  }
  if (empty()) return;
  low_ = Buffer<float>(low_floats);
  multiply_down(x, compute == Compute::kFp32 ? Compute::kFp32 : Compute::kInt8, executor);
}

void LoraTerm::multiply_down(const Tensor& x, Compute compute, const Executor& executor) const {
  const auto product_of = [&](const Group& group) {
    const int64_t k = x.shape[-1];
    LinearArgs args;
    args.x = {x.dtype, {group.rows.size(), k}, advance(x.data, x.dtype, group.rows.begin * k)};
    args.parts = std::span(&group.update.down, 1);
    args.compute = compute;
    args.y = low_.data() + group.first_low;
    args.check();
    return args;
  };
  const LinearKernel& kernel = *groups_[0].lora.kernel_;
  if (groups_.size() == 1) return kernel.run(product_of(groups_[0]), executor);
  std::vector<LinearArgs> products;
  for (const Group& group : groups_) products.push_back(product_of(group));
  kernel.run_all(products, executor);
}

void LoraTerm::add(size_t part, Range rows, Range columns, float* sums, int64_t stride) const {
  for (const Group& group : groups_) {
    const Range shared_rows = rows.intersect(group.rows);
    const cpu::Panels* up = group.update.parts[part].up.get();
    if (!up || shared_rows.empty()) continue;
    if (columns.end > up->n) fail("the adapter's update has only ", up->n, " columns");
    const int64_t ranks = group.update.down->n;
    const float* low = low_.data() + group.first_low + group.update.parts[part].first_rank;
    cpu::DenseProduct product = {};
    product.lda = ranks;
    product.b = up->panel(columns.begin / kLanes);
    product.b_type = up->float_type;
    product.panel_stride = up->k * kLanes;
    product.k_stride = kLanes;
    product.panels = static_cast<int>(ceil_div(columns.size(), kLanes));
    product.depth = up->k;
    product.ldc = stride;
    product.accumulate = true;
    // This thread's next block has the next columns.
    product.prefetch = product.panels * up->format.panel_bytes;
    for (const Range band : Chunks{shared_rows, group.lora.tiles_.dense_rows}) {
      product.a = low + (band.begin - group.rows.begin) * ranks;
      product.rows = static_cast<int>(band.size());
      product.c = sums + (band.begin - rows.begin) * stride;
      group.lora.tiles_.dense_product(product);
      product.prefetch = 0;
    }
  }
}

}  // namespace catlass
