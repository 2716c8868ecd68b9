// Prints a Markdown table of Fourge's CPU times beside ggml's, and checks every contender's results.
#include <algorithm>
#include <array>
#include <charconv>
#include <chrono>
#include <cmath>
#include <cstdio>
#include <numeric>
#include <random>
#include <stdexcept>
#include <string>
#include <string_view>

#include "layer.hpp"

namespace {

constexpr double kRotatedBytes = 256e6;
constexpr double kBytesPerWeight = 4.5 / 8;
constexpr int64_t kMaxCopies = 4096;
constexpr int kRounds = 21;
constexpr std::chrono::milliseconds kBurst{10};

struct Contender {
  const char* name;
  double error_bound;
  std::unique_ptr<Layer> layer;
  std::vector<float> weights = layer->dequantized();
};

std::vector<float> gaussian(int64_t count) {
  std::mt19937 generator(count);
  std::normal_distribution<float> normal;
  std::vector<float> values(count);
  for (float& value : values) value = normal(generator);
  return values;
}

// Against an fp64 product with the contender's own weights, over outputs spread across all tokens.
void check_results(Contender& contender, const Problem& problem, const std::vector<float>& tokens) {
  const float* results = contender.layer->run();
  const int64_t outputs = std::ssize(tokens) / problem.columns * problem.rows;
  double error = 0;
  double norm = 0;
  for (int64_t i = outputs - 1; i >= 0; i -= outputs / 4096 | 1) {
    const auto token = tokens.begin() + i / problem.rows * problem.columns;
    const auto row = contender.weights.begin() + i % problem.rows * problem.columns;
    const double exact = std::inner_product(token, token + problem.columns, row, 0.0, std::plus<>(),
                                            std::multiplies<double>());  // NOLINT: the products are fp64
    error += (results[i] - exact) * (results[i] - exact);
    norm += exact * exact;
  }
  if (!(std::sqrt(error / norm) <= contender.error_bound)) {
    throw std::runtime_error(std::string(contender.name) + " is off by " +
                             std::to_string(std::sqrt(error / norm)));
  }
}

// Milliseconds a call, over a short burst of calls.
double time_burst(Layer& layer) {
  using Clock = std::chrono::steady_clock;
  const Clock::time_point start = Clock::now();
  int calls = 0;
  std::chrono::duration<double, std::milli> elapsed{};
  while (elapsed < kBurst) {
    layer.run();
    ++calls;
    elapsed = Clock::now() - start;
  }
  return elapsed.count() / calls;
}

// The contenders take turns, so that a change in the machine's load meets them all.
std::vector<double> median_times(std::vector<Contender>& contenders) {
  std::vector<std::array<double, kRounds>> times(contenders.size());
  for (int round = 0; round < kRounds; ++round) {
    for (size_t i = 0; i < contenders.size(); ++i) times[i][round] = time_burst(*contenders[i].layer);
  }
  std::vector<double> medians;
  for (auto& samples : times) {
    std::sort(samples.begin(), samples.end());
    medians.push_back(samples[kRounds / 2]);
  }
  return medians;
}

void compare(const Problem& problem, const std::vector<int>& token_counts) {
  std::vector<Contender> contenders;
  contenders.push_back({"w4a8", 0.015, fourge_layer(problem, FOURGE_PRECISION_W4A8)});
  contenders.push_back({"w4a16", 1e-4, fourge_layer(problem, FOURGE_PRECISION_W4A16)});
  contenders.push_back({"ggml NVFP4", 0.015, ggml_nvfp4_layer(problem)});
  contenders.push_back({"ggml Q4_0", 0.015, ggml_repacked_q4_0_layer(problem)});

  std::printf("| Tokens |");
  for (const Contender& contender : contenders) std::printf(" %s, ms |", contender.name);
  std::printf(" w4a8 over NVFP4 | w4a8 over Q4_0 |\n| --- | --- | --- | --- | --- | --- | --- |\n");
  for (const int count : token_counts) {
    const std::vector<float> tokens = gaussian(count * problem.columns);
    for (Contender& contender : contenders) {
      contender.layer->prepare(tokens);
      check_results(contender, problem, tokens);
    }
    const std::vector<double> times = median_times(contenders);
    std::printf("| %d |", count);
    for (const double time : times) std::printf(" %.3g |", time);
    std::printf(" %.2f | %.2f |\n", times[2] / times[0], times[3] / times[0]);
    std::fflush(stdout);
  }
}

int positive(const char* argument) {
  const std::string_view text = argument;
  int value = 0;
  const auto [end, error] = std::from_chars(text.begin(), text.end(), value);
  if (error != std::errc() || end != text.end() || value <= 0) {
    throw std::invalid_argument("'" + std::string(text) + "' is not a positive integer");
  }
  return value;
}

}  // namespace

int main(int argc, char** argv) try {
  if (argc < 5) throw std::invalid_argument("usage: bench_ggml THREADS N K TOKENS...");
  const int64_t rows = positive(argv[2]);
  const int64_t columns = positive(argv[3]);
  if (columns % 64 != 0) throw std::invalid_argument("ggml's NVFP4 needs a K that is a multiple of 64");
  std::vector<int> token_counts;
  std::transform(argv + 4, argv + argc, std::back_inserter(token_counts), positive);

  const double bytes = kBytesPerWeight * static_cast<double>(rows * columns);
  const auto copies =
      static_cast<int>(std::clamp<int64_t>(std::llround(kRotatedBytes / bytes), 2, kMaxCopies));
  const int threads = positive(argv[1]);
  std::printf("N %lld, K %lld, %d threads, %.0f MB of weights in rotation\n\n", static_cast<long long>(rows),
              static_cast<long long>(columns), threads, copies * bytes / 1e6);
  compare({rows, columns, threads, copies, gaussian(rows * columns)}, token_counts);
  return 0;
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
