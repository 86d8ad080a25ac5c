// The contracts of the tiles that work along rows: the epilogue, norms, convolutions and recurrences.
#pragma once

#include "core/narrow.h"
#include "ops/activation.h"

namespace catlass::cpu {

// What every matmul does with a block of its sums, z. Null terms are left out.
//   y = act(alpha * z + beta * c + bias + row_bias) * (up + up_bias) * out_scale + residual
// An int8 y is rounded to nearest and saturated, and is 0 for a NaN.
struct Epilogue {
  int64_t rows;
  int64_t columns;
  const void* z;
  const void* up = nullptr;
  DType z_type = DType::kFloat32;  // of z and up
  int64_t ldz;
  float alpha = 1;
  float beta = 1;
  const void* c = nullptr;
  DType c_type = DType::kNone;
  const void* bias = nullptr;
  const void* up_bias = nullptr;
  DType bias_type = DType::kFloat32;
  const float* row_bias = nullptr;
  Activation activation = Activation::kNone;
  bool is_rough = false;                   // allows a GELU that is off by 0.0002
  float slope = 0;                         // of a leaky ReLU
  const ClampedSwiGlu* clamped = nullptr;  // replaces the activation, and needs `up`
  const float* out_scale = nullptr;
  const void* residual = nullptr;
  void* y;
  DType y_type;  // of y and the residual
  int64_t ldy;   // of y, c and the residual
};

// Normalizes one row, as NormArgs describes. `scratch` holds the width, rounded up to whole vectors.
struct NormRow {
  int64_t width;
  DType type;
  const void* x;
  const void* residual;
  const void* input_bias;
  DType weight_type;  // of the weight and the bias
  const void* weight;
  const void* bias;
  bool centered;
  float epsilon;
  void* y;
  void* sum;
  float* mean;  // this and `inverse_deviation` are optional outputs of one number
  float* inverse_deviation;
  float* scratch;
};

// to[o][j] = bias + sum over i of matrix[o * inputs + i] * from[i][j], which is a transform of Winograd's.
// A null row counts as zeros. Needs width >= 16.
struct RowMix {
  static constexpr int kMostRows = 6;

  const float* matrix;
  int inputs;
  int outputs;
  int64_t width;
  DType from_type;
  DType to_type;
  float bias = 0;
  const void* from[kMostRows] = {};
  void* to[kMostRows] = {};
};

// y[t][c] = act(bias[c] + sum over j, in order, of weight[j][c] * x[t + j][c]) * gate[t][c]
//
// x holds rows + taps - 1 rows of whole vectors. The bias and the gate may be null.
struct ShortConv {
  const float* x;
  int64_t ldx;
  const float* weight;
  int64_t ldw;
  int64_t taps;
  const float* bias;
  Activation activation;
  const float* gate;
  int64_t ldg;
  int64_t rows;
  int64_t columns;
  float* y;
  int64_t ldy;
};

// Linear attention. For each token t in turn, with a state S of [key_size][width]:
//   u = rates[t] * (v[t] - decays[t] * k[t] @ S), or without `corrects`, rates[t] * v[t]
//   S = decays[t] * S + outer(k[t], u);  y[t] = q[t] @ S
// The bits are the same however the tokens are cut into calls. Needs tokens >= 1.
struct Recurrence {
  int64_t tokens;
  int64_t key_size;  // also the stride of q and k
  int64_t width;     // in whole vectors; also the stride of v, y and the states
  const float *q, *k, *v;
  const float *decays, *rates;
  bool corrects;
  const float* past;
  float* present;  // may be the same memory as `past`, or null if nobody needs it
  float* scratch;  // key_size * 64 floats
  float* y;
  const float* next_state;  // prefetched meanwhile
};

}  // namespace catlass::cpu
