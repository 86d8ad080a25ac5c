// Tiled layouts, and moving elements between any two.
#pragma once

#include <vector>

#include "ops/kernel.h"

namespace catlass {

enum class Layout { kNd, kNz, kNz32, kNc1hwc0, kNdc1hwc0, kFilter2d, kFilter3d };
constexpr const char* kLayoutNames[] = {"nd", "nz", "nz32", "nc1hwc0", "ndc1hwc0", "filter2d", "filter3d"};

constexpr int64_t kNzRows = 16;
constexpr int64_t kChannelRun = 16;

// The elements of a row that lie together in an NZ layout.
int64_t nz_run(Layout layout, int bits);

// Nested loops that copy elements. Starts and strides count elements.
struct Box {
  struct Axis {
    int64_t size, from_stride, to_stride;
  };
  std::vector<Axis> axes;
  int64_t from_start = 0;
  int64_t to_start = 0;
};

struct MoveArgs {
  const void* from = nullptr;
  void* to = nullptr;
  int64_t element_bytes = 0;
  std::vector<Box> boxes;
  int64_t cleared = 0;  // elements of `to` that become zeros first
};

using MoveKernel = Kernel<MoveArgs>;

// A plain shape and its tiled form. For elements of 4 bits, the shapes and the moves count bytes.
class TiledLayout {
 public:
  TiledLayout(Layout layout, const Shape& logical, int bits);

  MoveArgs to_tiled(const void* plain_data, void* tiled_data) const;
  MoveArgs to_plain(const void* tiled_data, void* plain_data) const;

  Shape plain, tiled;

 private:
  // Adds an axis of the plain tensor. With a `run`, it is cut into runs that lie `run_stride` apart.
  void add_axis(int64_t size, int64_t plain_stride, int64_t stride, int64_t run = 0, int64_t run_stride = 0);

  int64_t element_bytes_;
  std::vector<Box> boxes_ = {Box{}};  // from plain to tiled
};

}  // namespace catlass
