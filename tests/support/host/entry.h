// Follows a kernel's source, and hands KERNEL to main.cpp.
extern const int kClusterBlocks = CLUSTER;

template <class... Parameters>
static void call_with(void (*function)(Parameters...), unsigned char* arguments) {
  [&]<size_t... i>(std::index_sequence<i...>) { function(*(Parameters*)(arguments + 512 * i)...); }(std::index_sequence_for<Parameters...>{});
}

void call_kernel(unsigned char* arguments) { call_with(KERNEL, arguments); }
