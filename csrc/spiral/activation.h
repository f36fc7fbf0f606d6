// The bias and activation, and their backward.
#pragma once

#include "common/exp_log.h"
#include "common/half.h"
#include "common/threads.h"

namespace geomops {

// The order is that of ACTIVATIONS in geomops/common/spiral.py.
enum class Activation { None, Relu, Elu, LeakyRelu };
constexpr double kLeak = 0.01;

// Only the products of bfloat16 pairs write that type, and they need AVX-512.
template <class T>
GEOMOPS_INLINE void store_bfloat16([[maybe_unused]] BFloat16* target, [[maybe_unused]] Vec<T> value,
                                   [[maybe_unused]] int count) {
#ifdef GEOMOPS_AVX512
  if constexpr (std::is_same_v<T, float>) {
    const auto bits = Vec<uint32_t>(value);
    const Vec<uint32_t> rounded = value != value ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
    _mm256_mask_storeu_epi16(target, (1u << count) - 1, _mm512_cvtepi32_epi16(__m512i(rounded)));
  }
#endif
}

// Adds the bias to the finished rows of a padded tile, activates them, and writes them to the output.
template <class T>
struct Output {
  using V = Vec<T>;
  T* data;
  int64_t channels;
  const T* bias = nullptr;
  Activation activation = Activation::None;
  bool is_bfloat16 = false;  // If set, `data` really points to BFloat16 values.

  void write(const T* tile, int64_t pitch, int64_t begin, int64_t end) const {
    write(tile, pitch, begin, end, 0, channels);
  }

  // The tile holds only the channels left .. right.
  __attribute__((noinline)) void write(const T* tile, int64_t pitch, int64_t begin, int64_t end, int64_t left,
                                       int64_t right) const {
    with_constant<0, 3>(int(activation), [=, self = *this](auto kind) {
      for_vectors<V>(right - left, [&](int64_t c, auto count) GEOMOPS_LAMBDA {
        const V shift = self.bias ? load_first<V>(self.bias + left + c, count) : V{};
        for (int64_t row = begin; row < end; ++row) {
          V y = load<V>(tile + (row - begin) * pitch + c) + shift;
          if constexpr (Activation(kind.value) == Activation::Relu) y = vmax(V{}, y);
          if constexpr (Activation(kind.value) == Activation::Elu) y = y < 0 ? vexpm1(y) : y;
          if constexpr (Activation(kind.value) == Activation::LeakyRelu) y = y < 0 ? y * T(kLeak) : y;
          const int64_t at = row * self.channels + left + c;
          self.is_bfloat16 ? store_bfloat16<T>(reinterpret_cast<BFloat16*>(self.data) + at, y, count)
                           : store_first(self.data + at, y, count);
        }
      });
    });
  }
};

// Writes the gradient before the activation to `before`, unless there is no activation, and its sum over the
// rows to `grad_bias`, unless that is null.
template <class T>
void undo_activation(const T* upstream, const T* out, int64_t rows, int64_t channels, Activation activation,
                     T* before, T* grad_bias) {
  using V = Vec<T>;
  constexpr int64_t kBlock = 64;
  const int64_t blocks = ceil_div(rows, kBlock), padded = round_up(channels, 16);
  const int workers = workers_for(blocks, kBlock * (2 + channels / 4.0));
  Buffer<double> sums(workers * padded, 0);
  parallel_ranges(blocks, workers, [&](int64_t first, int64_t last, int worker) {
    for (int64_t begin = first * kBlock; begin < last * kBlock; begin += kBlock) {
      const int64_t offset = begin * channels, count = std::min(kBlock, rows - begin);
      if (activation != Activation::None) {
        for_vectors<V>(count * channels, [&](int64_t i, auto lanes) GEOMOPS_LAMBDA {
          const V g = load_first<V>(upstream + offset + i, lanes), y = load_first<V>(out + offset + i, lanes);
          const V below = activation == Activation::Relu
                              ? V{}
                              : g * (activation == Activation::Elu ? y + 1 : splat<V>(kLeak));
          store_first(before + offset + i, y <= 0 ? below : g, lanes);
        });
      }
      if (!grad_bias) continue;
      const T* source = (activation == Activation::None ? upstream : before) + offset;
      for_vectors<V>(channels, [&](int64_t c, auto lanes) GEOMOPS_LAMBDA {
        V sum{};
        for (int64_t row = 0; row < count; ++row) sum += load_first<V>(source + row * channels + c, lanes);
        for (int lane = 0; lane < kLanes<V>; ++lane) sums[worker * padded + c + lane] += sum[lane];
      });
    }
  });
  sum_parts(sums.data(), workers, padded);
  if (grad_bias) std::copy_n(sums.data(), channels, grad_bias);
}

}  // namespace geomops
