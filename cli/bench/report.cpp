#include "cli/bench/report.hpp"

#include <fmt/format.h>

#include <array>
#include <nlohmann/json.hpp>
#include <numeric>

#include "cli/bench/host_peaks.hpp"

namespace anyattn::cli {
namespace {

constexpr const char* kAbsent = "-";

std::string flops_text(double flops) { return with_unit(flops / 1e9, std::array{"GFLOP/s", "TFLOP/s"}); }
std::string bandwidth_text(double bytes) { return with_unit(bytes / 1e9, std::array{"GB/s", "TB/s"}); }

Table titled_table(Console& console, const Device& device) {
  console.line(fmt::format("{}: {}", device.name(), device.description()));
  return {console,
          {{"workload", -15},
           {"dtype", -5},
           {"pass", -8},
           {"kernel", -8},
           {"tile", 7},
           {"time", 7},
           {"+copies", 7},
           {"rate", 12},
           {"peak", 4},
           {"/fwd", 4},
           {"memory", 7},
           {"scores", 7},
           {"error", 7}}};
}

double score_matrix_bytes(const Subject& subject) {
  const Sizes& sizes = subject.workload.sizes;
  const std::vector<int32_t>& lengths = subject.workload.q_lengths;
  const int64_t rows = lengths.empty() ? sizes.batch * sizes.q_len : std::reduce(lengths.begin(), lengths.end());
  return static_cast<double>(size_of(subject.dtype)) * sizes.heads * rows * sizes.kv_len;
}

std::optional<double> ratio_to_forward(const Measurement& measurement) {
  if (!measurement.forward_seconds) return std::nullopt;
  return measurement.on_device.median / *measurement.forward_seconds;
}

std::string error_text(const std::optional<Accuracy>& accuracy) {
  if (!accuracy) return kAbsent;
  const std::string error = fmt::format("{:.1e}", accuracy->largest_error);
  return accuracy->wrong == 0 ? error : fmt::format("{}  WRONG: {} of {}", error, accuracy->wrong, accuracy->checked);
}

std::vector<std::string> cells(const Subject& subject, const Plan& plan, const Measurement& measurement,
                               std::optional<double> share) {
  const double seconds = measurement.on_device.median;
  const std::optional<double> ratio = ratio_to_forward(measurement);
  return {subject.workload.name,
          name_of(subject.dtype),
          name_of(subject.pass),
          plan.kernel(),
          fmt::format("{}x{}", plan.block_q(), plan.block_kv()),
          duration_text(seconds),
          measurement.with_transfers ? duration_text(measurement.with_transfers->median) : kAbsent,
          subject.workload.is_decode() ? bandwidth_text(measurement.work.bytes / seconds)
                                       : flops_text(measurement.work.flops / seconds),
          share ? fmt::format("{:.0f}%", 100 * *share) : kAbsent,
          ratio ? fmt::format("{:.2f}", *ratio) : kAbsent,
          size_text(static_cast<double>(plan.workspace_bytes())),
          size_text(score_matrix_bytes(subject)),
          error_text(measurement.accuracy)};
}

template <typename Value>
Json or_null(const std::optional<Value>& value) {
  return value ? Json(*value) : Json();
}

Json described(const Subject& subject) {
  const auto lengths = [](const std::vector<int32_t>& listed) { return listed.empty() ? Json() : Json(listed); };
  const auto name = [](const std::optional<Encoding>& format) { return format ? Json(format->name()) : Json(); };
  const Sizes& sizes = subject.workload.sizes;
  const Masking& masking = subject.workload.masking;
  return {{"workload", subject.workload.name},
          {"dtype", name_of(subject.dtype)},
          {"pass", name_of(subject.pass)},
          {"batch", sizes.batch},
          {"heads", sizes.heads},
          {"kv_heads", sizes.kv_heads},
          {"q_len", sizes.q_len},
          {"kv_len", sizes.kv_len},
          {"head_dim", sizes.head_dim},
          {"value_dim", sizes.value_dim},
          {"causal", subject.workload.causal},
          {"padding", subject.workload.has_padding},
          {"bias", subject.workload.has_bias},
          {"dropout", subject.workload.dropout},
          {"batch_invariant", subject.workload.is_batch_invariant},
          {"q_format", name(subject.workload.formats.q)},
          {"k_format", name(subject.workload.formats.k)},
          {"v_format", name(subject.workload.formats.v)},
          {"top_k", or_null(subject.workload.top_k)},
          {"document_len", or_null(masking.document)},
          {"prefix_len", or_null(masking.prefix)},
          {"mask_as", masking.any() ? Json(name_of(masking.form)) : Json()},
          {"relative_radius", or_null(subject.workload.relative_radius)},
          {"q_lengths", lengths(subject.workload.q_lengths)},
          {"kv_lengths", lengths(subject.workload.kv_lengths)},
          {"page_size", or_null(subject.workload.page_size)}};
}

Json described(const std::optional<Accuracy>& accuracy) {
  if (!accuracy) return {};
  return {{"largest", accuracy->largest_error},
          {"share_of_allowance", accuracy->worst_ratio},
          {"checked", accuracy->checked},
          {"wrong", accuracy->wrong}};
}

Json described(const Measurement& measurement) {
  const Timing& timing = measurement.on_device;
  return {{"seconds", timing.median},
          {"fastest_seconds", timing.fastest},
          {"slowest_seconds", timing.slowest},
          {"samples", timing.samples},
          {"seconds_with_transfers", measurement.with_transfers ? Json(measurement.with_transfers->median) : Json()},
          {"flops_per_second", measurement.work.flops / timing.median},
          {"bytes_per_second", measurement.work.bytes / timing.median},
          {"ratio_to_forward", or_null(ratio_to_forward(measurement))},
          {"error", described(measurement.accuracy)}};
}

}  // namespace

BenchReport::BenchReport(Console& console, const Device& device)
    : console_(console), device_(device), table_(titled_table(console, device)) {}

BenchReport::~BenchReport() = default;

std::optional<double> BenchReport::share_of_peak(const Subject& subject, const Measurement& measurement) {
  if (device_.name() != "cpu") return std::nullopt;
  const double seconds = measurement.on_device.median;
  if (subject.workload.is_decode()) {
    if (!peak_bytes_per_second_) peak_bytes_per_second_ = measure_host_bytes_per_second();
    return measurement.work.bytes / seconds / *peak_bytes_per_second_;
  }
  if (!peak_flops_) peak_flops_ = measure_host_flops();
  return measurement.work.flops / seconds / *peak_flops_;
}

void BenchReport::add(const Subject& subject, const ReadyPass& pass, const Measurement& measurement) {
  const std::optional<double> share = share_of_peak(subject, measurement);
  table_.row(cells(subject, pass.plan(), measurement, share));
  Json result = described(subject);
  result.update(Json(pass));
  result.update(described(measurement));
  result.update({{"share_of_peak", or_null(share)}, {"score_matrix_bytes", score_matrix_bytes(subject)}});
  results_.push_back(std::move(result));
  if (measurement.accuracy && measurement.accuracy->wrong > 0) ++wrong_rows_;
}

void BenchReport::add_skipped(const Subject& subject, const std::string& reason) {
  table_.row({subject.workload.name, name_of(subject.dtype), name_of(subject.pass), "skipped: " + reason});
  Json result = described(subject);
  result["reason"] = reason;
  skipped_.push_back(std::move(result));
}

Exit BenchReport::finish() {
  if (peak_flops_) console_.line("peak f32 arithmetic: " + flops_text(*peak_flops_));
  if (peak_bytes_per_second_) console_.line("peak memory reads: " + bandwidth_text(*peak_bytes_per_second_));
  console_.document({{"device", device_.name()},
                     {"description", device_.description()},
                     {"threads", device_.name() == "cpu" ? Json(num_threads()) : Json()},
                     {"peak_flops_per_second", or_null(peak_flops_)},
                     {"peak_bytes_per_second", or_null(peak_bytes_per_second_)},
                     {"results", results_},
                     {"skipped", skipped_}});
  if (wrong_rows_ > 0) {
    console_.notice(fmt::format("{} of {} results miss the reference", wrong_rows_, results_.size()));
    return Exit::wrong_result;
  }
  if (results_.empty()) console_.notice("no kernel covers any of these problems");
  return results_.empty() ? Exit::refused : Exit::success;
}

}  // namespace anyattn::cli
