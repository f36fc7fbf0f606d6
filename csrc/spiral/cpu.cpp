// spiral_conv and spiral_depthwise_conv: the choice of method for each pass.
#include <cstring>

#include "spiral/depthwise.h"
#include "spiral/distinct.h"
#include "spiral/few_rows.h"

namespace geomops {
namespace {

template <class T>
void convolve(const SpiralLists& lists, const InverseLists& inverse, const T* x, WeightView<const T> weight,
              Output<T> out) {
  if (scattering_is_faster(inverse, weight)) return multiply_and_scatter(inverse, x, weight, out);
  gather_and_multiply<SpiralLists, T>(lists, x, weight, out, nullptr, {});
}

void spiral_conv(const Tensor& x, const Tensor& spirals, const Tensor& starts, const Tensor& readers,
                 const Tensor& owners, const Tensor& weight, const Tensor& bias, Activation activation,
                 bool is_depthwise, const Tensor& out) {
  dispatch_real(x, [&](auto real) {
    using T = decltype(real);
    const SpiralLists lists(x, spirals);
    const Output<T> output{out.output<T>(), out.size(-1), bias.data<T>(), activation};
    const T* source = x.data<T>();
    if (out.numel() == 0) return;
    if (is_depthwise)
      return depthwise<SpiralLists, T>(lists, source, weight.data<T>(), output, nullptr, nullptr);
    const auto view = WeightView<const T>::forward(weight.data<T>(), lists.slots, x.size(-1), out.size(-1));
    if (is_narrow<T>(view.gathered, view.other) && lists.sources <= 4 * lists.rows)
      return multiply_and_gather(lists, source, view, output);
    if (has_few_rows(lists, view)) return gather_and_dot(lists, source, view, output);
    convolve(lists, {lists, starts, readers, owners}, source, view, output);
  });
}

// Rows of bfloat16 channels, with two in each float. Rows that are odd or not aligned are copied, and padded.
class ChannelPairs {
 public:
  ChannelPairs(const Tensor& tensor, int64_t channels) {
    const BFloat16* source = tensor.data<BFloat16>();
    data = reinterpret_cast<const float*>(source);
    if (channels % 2 == 0 && uintptr_t(source) % sizeof(float) == 0) return;
    const int64_t rows = tensor.numel() / channels, pairs = ceil_div(channels, 2);
    float* target = copy_.emplace(rows * pairs).data();
    parallel_for(rows, 8 + pairs / 8, [=](int64_t row) {
      target[(row + 1) * pairs - 1] = 0;
      std::memcpy(target + row * pairs, source + row * channels, channels * sizeof(BFloat16));
    });
    data = target;
  }

  const float* data;

 private:
  std::optional<Buffer<float>> copy_;
};

// Runs a bfloat16 convolution with the instruction that multiplies pairs of channels. Returns false, having
// done nothing, where widening to float32 is faster.
bool spiral_conv_of_pairs(const Tensor& x, const Tensor& spirals, const Tensor& starts, const Tensor& readers,
                          const Tensor& owners, const Tensor& weight, const Tensor& bias,
                          Activation activation, bool is_depthwise, const Tensor& out) {
  const int64_t in = x.size(-1), pairs = ceil_div(in, 2), channels = out.size(-1);
  if (!has_fast_pairs() || x.dtype != DType::BFloat16 || is_depthwise || is_narrow<float>(pairs, channels) ||
      out.numel() == 0)
    return false;
  const ChannelPairs x_pairs(x, in), weight_pairs(weight, in);
  Buffer<float> shift(channels, 0);
  if (bias) widen_row(bias.data<BFloat16>(), 1, channels, shift.data());
  const SpiralLists lists(x, spirals);
  auto view = WeightView<const float>::forward(weight_pairs.data, lists.slots, pairs, channels);
  view.in_pairs = true;
  convolve<float>(
      lists, {lists, starts, readers, owners}, x_pairs.data, view,
      {reinterpret_cast<float*>(out.output<BFloat16>()), channels, shift.data(), activation, true});
  return true;
}

void spiral_conv_backward(const Tensor& x, const Tensor& spirals, const Tensor& starts, const Tensor& readers,
                          const Tensor& owners, const Tensor& weight, Activation activation,
                          bool is_depthwise, const Tensor& out, const Tensor& upstream, const Tensor& grad_x,
                          const Tensor& grad_weight, const Tensor& grad_bias) {
  dispatch_real(x, [&](auto real) {
    using T = decltype(real);
    const SpiralLists lists(x, spirals);
    const InverseLists inverse(lists, starts, readers, owners);
    const int64_t in = x.size(-1), channels = upstream.size(-1);
    const bool activated = activation != Activation::None;
    Buffer<T> before(activated ? upstream.numel() : 0);
    if (activated || grad_bias) {
      undo_activation(upstream.data<T>(), out.data<T>(), lists.total_rows(), channels, activation,
                      before.data(), grad_bias.data<T>());
    }
    const T *gradient = activated ? before.data() : upstream.data<T>(), *input = x.data<T>();
    Output<T> by_x{grad_x.output<T>(), in};
    if (is_depthwise)
      return depthwise(inverse, gradient, weight.data<T>(), by_x, input, grad_weight.data<T>());

    const auto view = WeightView<const T>::forward(weight.data<T>(), lists.slots, in, channels);
    const auto by_weight = WeightView<T>::forward(grad_weight.output<T>(), lists.slots, in, channels);
    if (by_x.data && is_narrow<T>(channels, in)) {
      multiply_and_gather(inverse, gradient, view.flipped(), by_x);
      by_x.data = nullptr;
    }
    // Threads that divided few rows would each need the whole weight, and a sum of its size. They take a
    // gradient each.
    if (by_x.data && by_weight.data && has_few_rows(lists, view) && inverse.total_rows() <= kFewRows) {
      return parallel_for(2, weight.numel(), [&](int64_t is_weight) {
        gather_and_multiply(inverse, gradient, view.flipped(), is_weight ? Output<T>{} : by_x, input,
                            is_weight ? by_weight.flipped() : WeightView<T>{});
      });
    }
    if ((by_x.data || by_weight.data) && !is_narrow<T>(channels, in) &&
        skipping_is_faster(inverse, view.flipped()))
      return gather_and_multiply_used(inverse, gradient, view.flipped(), by_x, input, by_weight.flipped());
    // One gather of the upstream gradient can serve both grad_x and the weight's gradient. With fewer spirals
    // than vertices, gathering x again is cheaper, since that product has fewer rows.
    const bool shares_gather =
        by_weight.data && lists.rows >= lists.sources && (by_x.data || is_narrow<T>(in, channels));
    if (by_x.data || shares_gather) {
      gather_and_multiply(inverse, gradient, view.flipped(), by_x, input,
                          shares_gather ? by_weight.flipped() : WeightView<T>{});
    }
    if (by_weight.data && !shares_gather)
      gather_and_multiply(lists, input, view, Output<T>{}, gradient, by_weight);
  });
}

GEOMOPS_KERNEL(spiral_conv);
GEOMOPS_KERNEL(spiral_conv_of_pairs);
GEOMOPS_KERNEL(spiral_conv_backward);

}  // namespace
}  // namespace geomops
