// Runs one launch of the kernel that it is linked with. Every buffer is an allocation of its exact size, so AddressSanitizer sees any stray access.
// Usage: kernel FOLDER blocks_x blocks_y blocks_z threads shared_bytes [buffer's address in the caller]...
// FOLDER holds `arguments`, each parameter in 512 bytes, and the buffers 0, 1 and so on, which are written back.
// Its file `unsettled` lists ranges that earlier kernels may still be writing, each as a buffer, an offset and a size.
// The output says whether the kernel let the next one start before its own PDL wait.
#include <sanitizer/asan_interface.h>

#include <filesystem>
#include <fstream>
#include <string>

#include "cuda.h"

using u8 = unsigned char;
using u64 = unsigned long long;

// entry.h defines these.
void call_kernel(u8* arguments);
extern const int kClusterBlocks;

static u8* parameters;
static std::vector<std::pair<u8*, size_t>> unsettled;
static bool guarded;

void host::guard_unsettled(bool on) {
  if (on == guarded || unsettled.empty()) return;
  for (const auto& [start, bytes] : unsettled) (on ? __asan_poison_memory_region : __asan_unpoison_memory_region)(start, bytes);
  guarded = on;
}

void host::check_settled(const void* from, size_t bytes) {
  if (guarded) require(!__asan_region_is_poisoned((void*)from, bytes), "a copy starts before the PDL wait");
}

bool host::is_settled(const void* from) { return !__asan_address_is_poisoned(from); }

void host::touch(const void* from, size_t bytes) {
  const bool was_guarded = guarded;
  guard_unsettled(false);
  require(!__asan_region_is_poisoned((void*)from, bytes), "a prefetch lies outside its buffer");
  guard_unsettled(was_guarded);
}

static void* allocate(size_t bytes, size_t alignment) {
  void* memory;
  host::require(!posix_memalign(&memory, alignment, bytes), "out of memory");
  return memory;
}

struct Buffer {
  const std::string path;
  const u64 origin;
  const size_t bytes = std::filesystem::file_size(path), skew = origin % 16;
  u8* const data = (u8*)allocate(skew + bytes, 256) + skew;

  void transfer(bool read) const {
    FILE* file = fopen(path.c_str(), read ? "rb" : "wb");
    host::require((read ? fread(data, 1, bytes, file) : fwrite(data, 1, bytes, file)) == bytes && !fclose(file), "short transfer");
  }
};

static void run_cluster(Dim first, int blocks, int threads, int shared_bytes) {
  constexpr size_t kStack = 48 << 10;
  static std::vector<char> stacks(blocks * threads * kStack);
  std::vector<host::Thread> fibers(blocks * threads);
  host::cluster.assign(blocks, {});
  host::cluster_meeting = {}, host::live_threads = fibers.size();
  for (int b = 0; b < blocks; b++) {
    host::Block& block = host::cluster[b];
    block.index = {first.x + b, first.y, first.z}, block.threads = threads, block.warps.resize(threads / 32);
    block.shared = (u8*)memset(allocate(shared_bytes, 1024), 0xFF, shared_bytes);
  }
  for (size_t i = 0; i < fibers.size(); i++) {
    host::Thread& fiber = fibers[i];
    fiber.index.x = i % threads, fiber.block = &host::cluster[i / threads];
    getcontext(&fiber.context);
    fiber.context.uc_stack = {&stacks[i * kStack], 0, kStack}, fiber.context.uc_link = &host::scheduler;
    makecontext(&fiber.context, [] { call_kernel(parameters), host::self->done = true, host::live_threads--, host::settle_cluster_meeting(); }, 0);
  }
  while (host::live_threads) {
    int resumed = 0;
    host::sweeps++;
    for (size_t warp = 0; warp < fibers.size(); warp += 32) {
      for (int before = -1; before != resumed;) {
        before = resumed;
        for (int lane = 0; lane < 32; lane++) {
          host::self = &fibers[warp + lane];
          if (host::self->done) continue;
          host::guard_unsettled(!host::self->has_waited);
          if (host::self->ready && !host::self->ready()) continue;
          resumed++, swapcontext(&host::scheduler, &host::self->context);
        }
      }
    }
    host::require(resumed, "deadlock");
  }
  for (host::Block& block : host::cluster) free(block.shared);
}

int main(int, char** words) {
  const std::string folder = *++words;
  const auto next = [&] { return strtoull(*++words, nullptr, 10); };
  gridDim = {unsigned(next()), unsigned(next()), unsigned(next())};
  const int threads = next(), shared_bytes = next();
  const Buffer arguments{folder + "/arguments", 0};
  arguments.transfer(true);
  std::vector<Buffer> buffers;
  while (words[1]) buffers.push_back({folder + "/" + std::to_string(buffers.size()), next()});
  for (const Buffer& buffer : buffers) buffer.transfer(true);
  for (u64* word = (u64*)arguments.data; word < (u64*)(arguments.data + arguments.bytes); word++) {
    const auto inside = std::ranges::find_if(buffers, [&](const Buffer& buffer) { return *word - buffer.origin < buffer.bytes; });
    if (inside != buffers.end()) *word += u64(inside->data) - inside->origin;
  }
  parameters = arguments.data;
  std::ifstream ranges(folder + "/unsettled");
  for (size_t index, offset, bytes; ranges >> index >> offset >> bytes;) unsettled.push_back({buffers[index].data + offset, bytes});
  for (unsigned z = 0; z < gridDim.z; z++)
    for (unsigned y = 0; y < gridDim.y; y++)
      for (unsigned x = 0; x < gridDim.x; x += kClusterBlocks) run_cluster({x, y, z}, kClusterBlocks, threads, shared_bytes);
  host::guard_unsettled(false);
  for (const Buffer& buffer : buffers) buffer.transfer(false);
  printf("%d", host::triggered_early);
}
