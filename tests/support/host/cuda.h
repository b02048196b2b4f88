// CUDA's built-ins for the host compiler. Each thread of a cluster is a fiber. A warp runs until it must wait for
// another, which is the schedule most likely to show a missing barrier.
#pragma once
#include <ucontext.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <functional>
#include <set>
#include <utility>
#include <vector>

#define __constant__
#define __device__
#define __forceinline__ inline
#define __global__
#define __grid_constant__
#define __launch_bounds__(...)
#define __cluster_dims__(...)

struct alignas(8) uint2 { unsigned x, y; };
struct alignas(16) uint4 { unsigned x, y, z, w; };
struct alignas(8) float2 { float x, y; };
struct alignas(16) float4 { float x, y, z, w; };
struct Dim { unsigned x, y, z; };

namespace host {

inline void require(bool holds, const char* what) {
  if (!holds) fprintf(stderr, "kernel fault: %s\n", what), _Exit(1);
}

using Work = std::vector<std::function<void()>>;

// Asynchronous operations. They happen as late as the kernel's waits allow.
struct Queue {
  Work open;
  std::deque<Work> groups;
  void commit() { groups.push_back(std::move(open)), open.clear(); }
  void wait(size_t pending) {
    for (; groups.size() > pending; groups.pop_front())
      for (auto& operation : groups.front()) operation();
  }
};

struct Meeting { int arrived = 0, round = 0; };
struct Warp { Meeting meeting; alignas(16) unsigned posted[2][32][8]; };
struct Block {
  Dim index;
  unsigned char* shared;
  int threads;
  Meeting barriers[16];
  std::vector<Warp> warps;
  std::set<const void*> unfenced;  // what cp.async wrote since the last proxy fence
  std::set<const void*> filled;    // where TMA has written
};
struct Thread {
  ucontext_t context;
  Dim index;
  Block* block;
  std::function<bool()> ready;
  bool done = false, has_waited = false;  // the second is about the PDL wait
  bool is_fenced = false;                 // whether it has made a proxy fence since it last waited for an mbarrier
  int cluster_round = 0, polls = 0;
  const void* polled = nullptr;
  Queue copies, mmas;
};

inline Thread* self;
inline ucontext_t scheduler;
inline std::vector<Block> cluster;
inline Meeting cluster_meeting;
inline int live_threads, sweeps;  // a sweep gives every warp a turn
inline bool triggered_early;  // whether a thread let the next kernel start before its own PDL wait

// Unsettled memory is what the previous kernels may still be writing. It is poisoned while a thread runs that has not
// passed the PDL wait. main.cpp defines these.
void guard_unsettled(bool on);
void check_settled(const void* from, size_t bytes);  // for a copy that starts now and reads later
bool is_settled(const void* from);
void touch(const void* from, size_t bytes);          // a prefetch must lie in a buffer, but that may be unsettled

inline void wait_until(std::function<bool()> ready) {
  if (ready()) return;
  self->ready = std::move(ready);
  swapcontext(&self->context, &scheduler);
}

inline void meet(Meeting& meeting, int threads) {
  const int round = meeting.round;
  if (++meeting.arrived == threads) meeting.arrived = 0, meeting.round++;
  wait_until([&meeting, round] { return meeting.round != round; });
}

inline void settle_cluster_meeting() {
  if (cluster_meeting.arrived == live_threads) cluster_meeting.arrived = 0, cluster_meeting.round++;
}

inline int lane() { return self->index.x % 32; }

// Every lane posts a value and sees all the others'.
inline auto exchange(const void* value, size_t bytes) {
  Warp& warp = self->block->warps[self->index.x / 32];
  auto posted = warp.posted[warp.meeting.round % 2];
  memcpy(posted[lane()], value, bytes);
  meet(warp.meeting, 32);
  return posted;
}

}  // namespace host

inline Dim gridDim;
#define threadIdx (host::self->index)
#define blockIdx (host::self->block->index)

inline void __syncthreads() { host::meet(host::self->block->barriers[0], host::self->block->threads); }
inline void __syncwarp() { host::exchange("", 0); }
template <class T>
T __shfl_sync(unsigned, T value, int lane) { return *(T*)host::exchange(&value, sizeof value)[lane % 32]; }
template <class T>
T __shfl_xor_sync(unsigned mask, T value, int bits) { return __shfl_sync(mask, value, host::lane() ^ bits); }
template <class T>
T __shfl_up_sync(unsigned mask, T value, int by) { return __shfl_sync(mask, value, host::lane() - (host::lane() < by ? 0 : by)); }
inline unsigned __ballot_sync(unsigned, bool vote) {
  const auto all = host::exchange(&vote, 1);
  unsigned votes = 0;
  for (int lane = 0; lane < 32; lane++) votes |= unsigned(*(bool*)all[lane]) << lane;
  return votes;
}
template <class T>
T reduce_warp(T value, auto join) {
  const auto all = host::exchange(&value, sizeof value);
  value = *(T*)all[0];
  for (int lane = 1; lane < 32; lane++) value = join(value, *(T*)all[lane]);
  return value;
}
inline unsigned __reduce_add_sync(unsigned, unsigned value) { return reduce_warp(value, std::plus{}); }
template <class T>
T __reduce_max_sync(unsigned, T value) { return reduce_warp(value, std::ranges::max); }
inline bool __any_sync(unsigned mask, bool vote) { return __ballot_sync(mask, vote); }
inline bool __all_sync(unsigned mask, bool vote) { return !__ballot_sync(mask, !vote); }
inline float rsqrtf(float x) { return 1 / std::sqrt(x); }
inline float __fmul_rn(float a, float b) { return a * b; }
inline unsigned __vmaxu2(unsigned a, unsigned b) { return std::max(a >> 16, b >> 16) << 16 | std::max(a & 0xFFFF, b & 0xFFFF); }
inline unsigned __vabsdiffu4(unsigned a, unsigned b) {
  unsigned result = 0;
  for (int bit = 0; bit < 32; bit += 8) result |= abs(int(a >> bit & 0xFF) - int(b >> bit & 0xFF)) << bit;
  return result;
}
inline int __popc(unsigned bits) { return std::popcount(bits); }
inline int __ffs(unsigned bits) { return __builtin_ffs(bits); }
inline void __threadfence() {}
template <class T>
T atomicAdd(T* to, T value) { return (*to += value) - value; }
inline unsigned __float_as_uint(float value) { return std::bit_cast<unsigned>(value); }
inline unsigned __funnelshift_r(unsigned low, unsigned high, int by) { return (high * 0x100000000ull | low) >> by; }
inline float __uint_as_float(unsigned bits) { return std::bit_cast<float>(bits); }
inline unsigned __umulhi(unsigned a, unsigned b) { return (unsigned long long)a * b >> 32; }
inline unsigned __byte_perm(unsigned low, unsigned high, unsigned selector) {
  unsigned result = 0;
  for (int byte = 0; byte < 4; byte++)
    result |= ((high * 0x100000000ull | low) >> 8 * (selector >> 4 * byte & 7) & 0xFF) << 8 * byte;
  return result;
}
template <class A, class B> auto min(A a, B b) { return std::min<decltype(a + b)>(a, b); }
template <class A, class B> auto max(A a, B b) { return std::max<decltype(a + b)>(a, b); }
