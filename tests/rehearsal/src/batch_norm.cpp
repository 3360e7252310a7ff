// CPU kernels for the five ops of synced BatchNorm, which torch has for CUDA alone.
// Their real host code has already checked devices and dtypes, and 16-bit floats arrive widened.

#include <ATen/TensorOperators.h>
#include <ATen/ops/zeros_like.h>
#include <torch/library.h>

namespace rehearsal {
namespace {

using at::Tensor;
using Optional = std::optional<Tensor>;

bool is_given(const Optional& tensor) { return tensor && tensor->defined(); }

// A row for each channel, holding all of that channel's values.
Tensor by_channel(const Tensor& x) { return x.transpose(0, 1).flatten(1); }

// One value for each channel, shaped to broadcast against `x`.
Tensor along_channels(const Tensor& values, const Tensor& x) {
  std::vector<int64_t> shape(x.dim(), 1);
  shape[1] = x.size(1);
  return values.reshape(shape);
}

std::tuple<Tensor, Tensor> stats(const Tensor& input, double eps) {
  const Tensor rows = by_channel(input), mean = rows.mean(1);
  const Tensor variance = (rows - mean.unsqueeze(1)).square().mean(1) + eps;
  return {mean, variance.rsqrt().masked_fill(variance == 0, 0)};
}

// The GPU merges the shards one after another, and so shares this one's trap: an empty shard
// gives NaN if it comes first, or if its `invstd` is 0. Callers must leave such shards out.
std::tuple<Tensor, Tensor> gather_stats(const Tensor&, const Tensor& means, const Tensor& invstds,
                                        const Optional& running_mean, const Optional& running_var,
                                        double momentum, double eps, const Tensor& counts) {
  Tensor mean = at::zeros_like(means[0]), squares = at::zeros_like(mean);
  double rows = 0;
  for (int64_t shard = 0; shard < means.size(0); shard++) {
    const double own = counts[shard].item<double>(), share = own / (rows + own);
    const Tensor gap = means[shard] - mean;
    squares += (invstds[shard].pow(-2) - eps) * own + gap.square() * (rows * share);
    mean += gap * share;
    rows += own;
  }
  if (is_given(running_mean)) running_mean->lerp_(mean, momentum);
  if (is_given(running_var)) running_var->lerp_(squares / (rows - 1), momentum);
  return {mean, (squares / rows + eps).rsqrt()};
}

Tensor normalize(const Tensor& input, const Optional& weight, const Optional& bias,
                 const Tensor& mean, const Tensor& invstd, double) {
  const Tensor gain = is_given(weight) ? invstd * *weight : invstd;
  const Tensor scaled = (input - along_channels(mean, input)) * along_channels(gain, input);
  return is_given(bias) ? scaled + along_channels(*bias, input) : scaled;
}

Tensor& normalize_out(const Tensor& input, const Optional& weight, const Optional& bias,
                      const Tensor& mean, const Tensor& invstd, double eps, Tensor& out) {
  out.copy_(normalize(input, weight, bias, mean, invstd, eps));
  return out;
}

// Results that the caller did not ask for are dropped with the real kernel's undefined ones.
std::tuple<Tensor, Tensor, Tensor, Tensor> backward_reduce(const Tensor& grad, const Tensor& input,
                                                           const Tensor& mean, const Tensor& invstd,
                                                           const Optional&, bool, bool, bool) {
  const Tensor sum = by_channel(grad).sum(1);
  const Tensor moment = by_channel(grad * (input - along_channels(mean, input))).sum(1);
  return {sum, moment, moment * invstd, sum};
}

Tensor backward_normalize(const Tensor& grad, const Tensor& input, const Tensor& mean,
                          const Tensor& invstd, const Optional& weight, const Tensor& sum,
                          const Tensor& moment, const Tensor& counts) {
  const auto rows = counts.sum().item<int64_t>();
  const Tensor through_statistics =
      normalize(input, invstd * moment / rows, sum / rows, mean, invstd, 0);
  const Tensor gain = is_given(weight) ? invstd * *weight : invstd;
  return (grad - through_statistics) * along_channels(gain, input);
}

TORCH_LIBRARY_IMPL(aten, CPU, library) {
  library.impl("batch_norm_stats", stats);
  library.impl("batch_norm_gather_stats_with_counts", gather_stats);
  library.impl("batch_norm_elemt", normalize);
  library.impl("batch_norm_elemt.out", normalize_out);
  library.impl("batch_norm_backward_reduce", backward_reduce);
  library.impl("batch_norm_backward_elemt", backward_normalize);
}

}  // namespace
}  // namespace rehearsal
