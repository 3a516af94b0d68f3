// Working memory that outlives a call, so that the next tree finds its pages already mapped.
#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <new>

#if defined(__linux__)
#include <sys/mman.h>
#endif

namespace jaxboost {

// Borrows a kept block, or allocates one. It takes no lock, so calls may overlap and a fork may come at any time.
class Scratch {
 public:
  explicit Scratch(size_t n_bytes) {
    for (auto& slot : kept_) {
      if ((block_ = slot.exchange(nullptr))) break;
    }
    if (block_ && block_->n_bytes >= n_bytes) return;
    operator delete(block_);
    block_ = new (operator new(sizeof(Block) + n_bytes)) Block{n_bytes};
  }

  // Asks for large pages on a part that will be used in full, and out of order.
  static void Widen([[maybe_unused]] const void* begin, [[maybe_unused]] const void* end) {
#if defined(MADV_HUGEPAGE)
    constexpr uintptr_t kPage = 2 << 20;
    const uintptr_t first = (reinterpret_cast<uintptr_t>(begin) + kPage - 1) / kPage * kPage;
    const uintptr_t last = reinterpret_cast<uintptr_t>(end) / kPage * kPage;
    if (first < last) madvise(reinterpret_cast<void*>(first), last - first, MADV_HUGEPAGE);
#endif
  }

  Scratch(const Scratch&) = delete;

  ~Scratch() {
    for (auto& slot : kept_) {
      if (Block* empty = nullptr; slot.compare_exchange_strong(empty, block_)) return;
    }
    operator delete(block_);
  }

  uintptr_t address() const { return reinterpret_cast<uintptr_t>(block_ + 1); }

  // Frees the blocks that no call is using, and returns their size.
  static int64_t Release() {
    int64_t freed = 0;
    for (auto& slot : kept_) {
      Block* block = slot.exchange(nullptr);
      if (block) freed += block->n_bytes;
      operator delete(block);
    }
    return freed;
  }

 private:
  struct Block {
    size_t n_bytes;  // that follow
  };

  inline static std::atomic<Block*> kept_[64] = {};  // one for each call that has run at the same time
  Block* block_ = nullptr;
};

}  // namespace jaxboost
