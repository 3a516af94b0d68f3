// Parallel loops on XLA's thread pool.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <exception>
#include <memory>
#include <thread>

#include "simd.h"
#include "xla/ffi/api/ffi.h"

namespace jaxboost {

inline int64_t CeilDiv(int64_t a, int64_t b) { return (a + b - 1) / b; }

// The pool may be busy, have no threads, or run a task inline. So the caller works through the tasks itself and
// waits only for those that a running helper has claimed, never for a helper to start. Helpers linger between
// loops, because one tree is hundreds of loops that each take less time than waking a thread.
class Team {
 public:
  explicit Team(xla::ffi::ThreadPool pool) : pool_(pool), size_(std::max<int64_t>(1, pool.num_threads())) {}
  ~Team() { board_->closed = true; }

  int size() const { return size_; }

  // Calls task(0) ... task(count - 1). `cost` is the whole loop's, roughly in nanoseconds.
  // The first exception that a task throws, on any thread, is thrown here once no task is running.
  template <class Task>
  void For(int64_t count, int64_t cost, const Task& task) {
    auto run = [](const void* erased, int64_t index) {
      Vectorized([&] { (*static_cast<const Task*>(erased))(index); });
    };
    const int wanted = std::min<int64_t>({size_, count, cost / kCostPerThread}) - 1;
    if (wanted <= 0) {
      for (int64_t index = 0; index < count; ++index) run(&task, index);
      return;
    }
    Board& board = *board_;
    board.run = run;
    board.task = &task;
    board.count = count;
    board.unfinished = count;
    board.unclaimed = count;
    for (int missing = wanted - board.helpers; missing > 0; --missing) Recruit();
    while (board.RunOne()) {}
    for (int spins = 0; board.unfinished > 0; ++spins) Idle(spins);
    if (board.failed.exchange(false)) std::rethrow_exception(board.failure);
  }

 private:
  static constexpr int64_t kCostPerThread = 4000;
  static constexpr int kSpinsBeforeYield = 500, kSpinsBeforeLeaving = 1500;

  struct Board {
    void (*run)(const void*, int64_t) = nullptr;
    const void* task = nullptr;
    int64_t count = 0;
    std::atomic<int64_t> unclaimed{0}, unfinished{0};
    std::atomic<int> helpers{0};
    std::atomic<bool> closed{false}, failed{false};
    std::exception_ptr failure;

    // The plain fields are read only after a claim, and do not change until that task has finished.
    bool RunOne() {
      for (int64_t left = unclaimed; left > 0;) {
        if (!unclaimed.compare_exchange_weak(left, left - 1)) continue;
        try {
          run(task, count - left);
        } catch (...) {
          if (!failed.exchange(true)) failure = std::current_exception();
        }
        --unfinished;
        return true;
      }
      return false;
    }
  };

  static void Idle(int spins) { spins < kSpinsBeforeYield ? Pause() : std::this_thread::yield(); }

  void Recruit() {
    auto help = [board = board_, caller = std::this_thread::get_id()] {
      if (std::this_thread::get_id() != caller) {
        for (int spins = 0; spins < kSpinsBeforeLeaving && !board->closed; ++spins) {
          if (board->RunOne()) spins = 0;
          else Idle(spins);
        }
      }
      --board->helpers;
    };
    ++board_->helpers;
    try {
      pool_.Schedule(std::move(help));
    } catch (const std::bad_alloc&) {  // other helpers may be at work, so the loop must go on without this one
      --board_->helpers;
    }
  }

  xla::ffi::ThreadPool pool_;
  int size_;
  std::shared_ptr<Board> board_ = std::make_shared<Board>();
};

}  // namespace jaxboost
