// Enough of CUDA to run csrc/cuda on the host. A block's threads are coroutines that take turns between barriers,
// so a thread runs as far ahead of the others as the barriers allow, and a missing barrier shows.
#pragma once

#include <setjmp.h>
#include <ucontext.h>

#include <functional>
#include <vector>

#define __device__
#define __global__
#define __shared__ static

enum cudaError_t { cudaSuccess, cudaErrorInvalidValue, cudaErrorInvalidConfiguration };
using cudaStream_t = void*;

struct dim3 {
  unsigned x;
  dim3(unsigned x = 1) : x(x) {}
};
struct cudaLaunchConfig_t {
  dim3 gridDim, blockDim;
  cudaStream_t stream;
};
inline dim3 threadIdx, blockIdx, gridDim;

inline const char* cudaGetErrorString(cudaError_t error) {
  return error == cudaErrorInvalidValue ? "invalid argument" : "invalid configuration argument";
}
inline cudaError_t cudaSetDevice(int) { return cudaSuccess; }

inline float __fmul_rn(float a, float b) {
  volatile float product = a * b;
  return product;
}

namespace host {

constexpr unsigned kMaxThreads = 1024, kStackBytes = 1 << 16;
enum class State { running, at_warp_barrier, at_block_barrier, done };

struct Thread {
  jmp_buf resume;  // Switching with _longjmp takes no system call, unlike swapcontext.
  State state;
  std::vector<char> stack;
};
inline Thread threads[kMaxThreads];
inline jmp_buf scheduler;
inline std::function<void()> kernel_call;

inline void pause(State state) {
  threads[threadIdx.x].state = state;
  if (!_setjmp(threads[threadIdx.x].resume)) _longjmp(scheduler, 1);
}

inline void thread_main() {
  for (;;) {
    kernel_call();
    pause(State::done);
  }
}

inline void resume(unsigned index) {
  threadIdx = index;
  if (_setjmp(scheduler)) return;
  Thread& thread = threads[index];
  if (!thread.stack.empty()) _longjmp(thread.resume, 1);
  thread.stack.resize(kStackBytes);
  ucontext_t context;
  getcontext(&context);
  context.uc_stack.ss_sp = thread.stack.data();
  context.uc_stack.ss_size = kStackBytes;
  makecontext(&context, thread_main, 0);
  setcontext(&context);
}

// Each warp runs alone up to the block's next barrier. Returns whether any thread waits there.
inline bool run_to_barrier(unsigned thread_count) {
  for (unsigned first = 0; first < thread_count; first += 32) {
    do {
      for (unsigned index = first; index < first + 32; ++index) {
        if (threads[index].state != State::done) resume(index);
      }
    } while (threads[first].state == State::at_warp_barrier);
  }
  for (unsigned index = 0; index < thread_count; ++index) {
    if (threads[index].state != State::done) return true;
  }
  return false;
}

}  // namespace host

inline void __syncthreads() { host::pause(host::State::at_block_barrier); }

template <class T>
T __shfl_xor_sync(unsigned, T value, int lane_mask) {
  static T offered[host::kMaxThreads];
  offered[threadIdx.x] = value;
  host::pause(host::State::at_warp_barrier);
  value = offered[threadIdx.x ^ lane_mask];
  host::pause(host::State::at_warp_barrier);
  return value;
}

template <class... Params, class... Args>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* config, void (*kernel)(Params...), Args... args) {
  const unsigned thread_count = config->blockDim.x;
  if (config->gridDim.x == 0 || thread_count > host::kMaxThreads) return cudaErrorInvalidConfiguration;
  host::kernel_call = [=] { kernel(args...); };
  gridDim = config->gridDim;
  for (blockIdx = 0; blockIdx.x < gridDim.x; ++blockIdx.x) {
    for (unsigned index = 0; index < thread_count; ++index) host::threads[index].state = host::State::running;
    while (host::run_to_barrier(thread_count)) {
    }
  }
  return cudaSuccess;
}
