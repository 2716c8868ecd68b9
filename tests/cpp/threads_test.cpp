// Results do not depend on who runs the work.
#include <atomic>
#include <thread>

#include "support.hpp"

namespace {

std::atomic<int64_t> widest_request;

void recording_pool(int64_t count, void (*body)(int64_t, int64_t, void*), void* state) {
  widest_request = std::max(widest_request.load(), count);
  thread_for_each(count, body, state);
}

// As a pool does when it is called from one of its own threads.
void one_range(int64_t count, void (*body)(int64_t, int64_t, void*), void* state) { body(0, count, state); }

class Threads : public KernelTest {
 protected:
  static std::vector<uint8_t> result(const Tensor& x, const Tensor& w, const fourge_context& context) {
    const Tensor out(FOURGE_FP32, {x.rows, w.rows});
    run_linear(args_for(x, w, out), context);
    return out.storage.copy();
  }
};

INSTANTIATE_TEST_SUITE_P(Cpu, Threads, KernelTest::all(), KernelTest::name);

TEST_P(Threads, GiveTheSameBitsInAnyNumberAndPool) {
  const Tensor w = random_weights(kNvfp4, {1000, 1024});
  for (const int m : {1, 70}) {
    const Tensor x = gaussian(FOURGE_FP32, {m, 1024});
    const std::vector<uint8_t> alone = result(x, w, context_with(1, nullptr));
    widest_request = 0;
    EXPECT_EQ(result(x, w, context_with(2, nullptr)), alone);
    EXPECT_EQ(result(x, w, context_with(3, recording_pool)), alone);
    EXPECT_EQ(result(x, w, context_with(7, one_range)), alone);
    EXPECT_EQ(widest_request, 3);
  }
}

TEST_P(Threads, CallsAtTheSameTimeShareNothing) {
  const Tensor w = random_weights(kNvfp4, {300, 512});
  const Tensor x = gaussian(FOURGE_FP32, {20, 512});
  const Tensor other = gaussian(FOURGE_FP32, {21, 512});
  const std::vector<uint8_t> expected = result(x, w, kCpu);
  std::thread rival([&] {
    for (int i = 0; i < 10; ++i) result(other, w, context_with(1, nullptr));
  });
  for (int i = 0; i < 10; ++i) EXPECT_EQ(result(x, w, context_with(1, nullptr)), expected);
  rival.join();
}

TEST(QuantizeThreads, FindTheSameGlobalScale) {
  const Tensor x = gaussian(FOURGE_FP32, {300, 1024});
  const Tensor expected = quantized(x, kNvfp4, FOURGE_PER_TENSOR);
  const Tensor out(kNvfp4, {300, 1024});
  const fourge_context context = context_with(5, thread_for_each);
  const fourge_quantize_args args{x, out, 0};
  EXPECT_OK(fourge_quantize(&context, &args));
  EXPECT_EQ(out.values(), expected.values());
}

}  // namespace
