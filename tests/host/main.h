// Runs a linear kernel. Every buffer is an allocation of its exact size, so AddressSanitizer sees any stray access.
// Usage: kernel FOLDER blocks threads cluster shared_bytes m x_stride y_stride x_box y_box
#include <filesystem>
#include <string>

static std::function<void()> kernel;

static void* allocate(size_t bytes, size_t alignment) {
  void* memory;
  host::require(!posix_memalign(&memory, alignment, bytes), "out of memory");
  return memory;
}

static void* read_file(const std::string& path) {
  if (!std::filesystem::exists(path)) return nullptr;
  const size_t bytes = std::filesystem::file_size(path);
  void* memory = allocate(bytes, 256);
  FILE* file = fopen(path.c_str(), "rb");
  host::require(fread(memory, 1, bytes, file) == bytes, "short read");
  fclose(file);
  return memory;
}

static void run_cluster(int first_block, int blocks, int threads, int shared_bytes) {
  constexpr size_t kStack = 48 << 10;
  static std::vector<char> stacks(blocks * threads * kStack);
  std::vector<host::Thread> fibers(blocks * threads);
  host::cluster.assign(blocks, {});
  host::cluster_meeting = {}, host::live_threads = fibers.size();
  for (int b = 0; b < blocks; b++) {
    host::Block& block = host::cluster[b];
    block.index.x = first_block + b, block.threads = threads, block.warps.resize(threads / 32);
    block.shared = (u8*)memset(allocate(shared_bytes, 1024), 0xFF, shared_bytes);
  }
  for (size_t i = 0; i < fibers.size(); i++) {
    host::Thread& fiber = fibers[i];
    fiber.index.x = i % threads, fiber.block = &host::cluster[i / threads];
    getcontext(&fiber.context);
    fiber.context.uc_stack = {&stacks[i * kStack], 0, kStack}, fiber.context.uc_link = &host::scheduler;
    makecontext(&fiber.context, [] { kernel(), host::self->done = true, host::live_threads--, host::settle_cluster_meeting(); }, 0);
  }
  while (host::live_threads) {
    int resumed = 0;
    for (size_t warp = 0; warp < fibers.size(); warp += 32) {
      for (int before = -1; before != resumed;) {
        before = resumed;
        for (int lane = 0; lane < 32; lane++) {
          host::self = &fibers[warp + lane];
          if (host::self->done || (host::self->ready && !host::self->ready())) continue;
          resumed++, swapcontext(&host::scheduler, &host::self->context);
        }
      }
    }
    host::require(resumed, "deadlock");
  }
  for (host::Block& block : host::cluster) free(block.shared);
}

int main(int, char** arguments) {
  const std::string folder = *++arguments;
  const auto next = [&] { return atoi(*++arguments); };
  const int blocks = next(), threads = next(), cluster = next(), shared_bytes = next();
  const auto buffer = [&](const char* name) { return read_file(folder + "/" + name); };
  Operands op{(u8*)buffer("tiles"), (float*)buffer("scales"), (float*)buffer("float_bias"), (u16*)buffer("narrow_bias"),
              (u16*)buffer("x"), (u16*)buffer("y")};
  op.m = next(), op.x_stride = next(), op.y_stride = next();
#ifdef TENSOR_MAPS
  const TensorMap x_map{(u16*)op.x, op.m, kK, op.x_stride, next()}, y_map{op.y, op.m, kN, op.y_stride, next()};
#endif
  kernel = [&] { CALL; };
  gridDim.x = blocks;
  for (int block = 0; block < blocks; block += cluster) run_cluster(block, cluster, threads, shared_bytes);
  const size_t bytes = std::filesystem::file_size(folder + "/y");
  FILE* file = fopen((folder + "/y").c_str(), "wb");
  return fwrite(op.y, 1, bytes, file) != bytes || fclose(file);
}
