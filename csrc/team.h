// Parallel loops on XLA's thread pool.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <exception>
#include <memory>
#include <thread>
#include <utility>
#include <vector>

#include "simd.h"
#include "xla/ffi/api/ffi.h"

namespace jaxboost {

inline int64_t CeilDiv(int64_t a, int64_t b) { return (a + b - 1) / b; }

// Tasks that are listed largest first, reordered so that each of `n_shares` equal runs of them is.
template <class T>
std::vector<T> Dealt(const std::vector<T>& tasks, size_t n_shares) {
  std::vector<T> dealt;
  for (size_t share = 0; share < n_shares; ++share) {
    for (size_t i = share; i < tasks.size(); i += n_shares) dealt.push_back(tasks[i]);
  }
  return dealt;
}

// The pool may be busy, have no threads, or run a task inline. So the caller works through the tasks itself and
// waits only for those that a running helper has claimed, never for a helper to start. Helpers linger between
// loops, because one tree is hundreds of loops that each take less time than waking a thread.
//
// Each thread has a seat, and starts on that seat's share of the tasks before it takes others'. So loop after loop
// the same rows go to the same core's cache, and the threads do not all contend for one counter.
class Team {
 public:
  // With `n_teams`, one of that many that share the pool.
  explicit Team(xla::ffi::ThreadPool pool, int64_t n_teams = 1)
      : pool_(pool), size_(std::max<int64_t>(1, pool.num_threads() / n_teams)) {}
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
    board.n_shares = wanted + 1;
    board.unfinished = count;
    for (int s = 0; s <= wanted; ++s) board.seats[s].unclaimed = board.First(s + 1) - board.First(s);
    ++board.loop;
    for (int s = 1; s <= wanted; ++s) Recruit(s);
    board.Work(0);
    for (int spins = 0; board.unfinished > 0; ++spins) Idle(spins);
    if (board.failed.exchange(false)) std::rethrow_exception(board.failure);
  }

 private:
  static constexpr int64_t kCostPerThread = 4000;
  static constexpr int kSpinsBeforeYield = 500, kSpinsBeforeLeaving = 1500;

  struct alignas(64) Seat {
    std::atomic<int64_t> unclaimed{0};
    std::atomic<bool> taken{false};
  };

  struct Board {
    explicit Board(int size) : seats(size) {}

    void (*run)(const void*, int64_t) = nullptr;
    const void* task = nullptr;
    int64_t count = 0;
    std::atomic<int> n_shares{0};
    std::atomic<int64_t> unfinished{0};
    alignas(64) std::atomic<int64_t> loop{0};  // what idle helpers watch
    std::atomic<bool> closed{false}, failed{false};
    std::exception_ptr failure;
    std::vector<Seat> seats;

    int64_t First(int share) const { return share * count / n_shares; }

    void Work(int seat) {
      for (int i = 0, n = n_shares; i < n; ++i) {
        while (RunOne((seat + i) % n)) {}
      }
    }

    // The plain fields are read only after a claim, and do not change until that task has finished.
    bool RunOne(int share) {
      for (int64_t left = seats[share].unclaimed; left > 0;) {
        if (!seats[share].unclaimed.compare_exchange_weak(left, left - 1)) continue;
        try {
          run(task, First(share + 1) - left);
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

  void Recruit(int seat) {
    if (board_->seats[seat].taken) return;
    auto help = [board = board_, seat, caller = std::this_thread::get_id()] {
      const bool is_inline = std::this_thread::get_id() == caller;
      for (int64_t spins = 0, seen = 0; !is_inline && spins < kSpinsBeforeLeaving && !board->closed; ++spins) {
        const int64_t loop = board->loop;
        if (std::exchange(seen, loop) == loop) Idle(spins);
        else board->Work(seat), spins = 0;
      }
      board->seats[seat].taken = false;
    };
    board_->seats[seat].taken = true;
    try {
      pool_.Schedule(std::move(help));
    } catch (const std::bad_alloc&) {  // other helpers may be at work, so the loop must go on without this one
      board_->seats[seat].taken = false;
    }
  }

  xla::ffi::ThreadPool pool_;
  int size_;
  std::shared_ptr<Board> board_ = std::make_shared<Board>(size_);
};

}  // namespace jaxboost
