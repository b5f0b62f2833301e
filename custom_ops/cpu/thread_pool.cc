#include "thread_pool.h"

#include <pthread.h>

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <exception>
#include <memory>
#include <mutex>
#include <stdexcept>
#include <thread>
#include <utility>
#include <vector>

namespace fd {
namespace {

// Longer than the Python between two steps, and short enough that an idle process uses no CPU.
constexpr auto kSpinTime = std::chrono::milliseconds(3);

// Spins until ready() or for kSpinTime, yielding now and then in case cores are oversubscribed.
template <class Ready>
bool spin_until(const Ready& ready) {
  const auto deadline = std::chrono::steady_clock::now() + kSpinTime;
  do {
    for (int i = 0; i < 1024; ++i) {
      if (ready()) return true;
#if defined(__x86_64__)
      __builtin_ia32_pause();
#elif defined(__aarch64__)
      asm volatile("isb");
#endif
    }
    std::this_thread::yield();
  } while (std::chrono::steady_clock::now() < deadline);
  return false;
}

struct alignas(8) Range {
  uint32_t begin, end;
};

// Tasks that one thread takes from the front, while idle threads take halves from the back.
class alignas(128) Share {
 public:
  void assign(Range range) { range_.store(range, std::memory_order_release); }

  // Each returns an empty range if no task is left.
  // The first takes several while many are left, as each exchange stalls the loads of a short task.
  Range take_first() {
    Range all = range_.load(std::memory_order_relaxed);
    while (all.begin < all.end) {
      const uint32_t end = all.begin + 1 + (all.end - all.begin - 1) / 4;
      if (range_.compare_exchange_weak(all, {end, all.end})) return {all.begin, end};
    }
    return {};
  }

  Range take_back_half() {
    Range all = range_.load(std::memory_order_relaxed);
    while (all.begin < all.end) {
      const uint32_t middle = all.begin + (all.end - all.begin) / 2;
      if (range_.compare_exchange_weak(all, {all.begin, middle})) return {middle, all.end};
    }
    return {};
  }

 private:
  std::atomic<Range> range_{Range{}};
};

// A job ends when its tasks have, not when every thread has shown up: a worker that is asleep or
// descheduled delays nothing, because the others take its share.
class Pool {
 public:
  explicit Pool(int size) : size_(size), shares_(2 * size) {
    try {
      for (int i = 1; i < size; ++i) workers_.emplace_back([this, i] { serve(i); });
    } catch (...) {
      stop();
      throw;
    }
  }

  ~Pool() { stop(); }

  void run(int64_t count, Task task, const void* context) {
    task_ = task;
    context_ = context;
    unfinished_.store(count, std::memory_order_relaxed);
    const auto bound = [&](int i) -> uint32_t { return ceil_div(count * i, size_); };
    for (int i = 0; i < size_; ++i) shares_[i].assign({bound(i), bound(i + 1)});
    announce();
    work(0);
    while (!spin_until([this] { return unfinished_.load() == 0; })) {
    }
    if (error_) std::rethrow_exception(std::exchange(error_, nullptr));
  }

 private:
  void announce() {
    ++job_;
    if (sleepers_.load() > 0) {
      std::lock_guard<std::mutex> lock(mutex_);
      wake_.notify_all();
    }
  }

  void stop() {
    stopping_ = true;
    announce();
    for (std::thread& worker : workers_) worker.join();
  }

  // The job is read only while holding one of its tasks, which keeps it from ending.
  void run_task(int64_t index) {
    try {
      task_(context_, index);
    } catch (...) {
      std::lock_guard<std::mutex> lock(mutex_);
      if (!error_) error_ = std::current_exception();
    }
  }

  int64_t drain(Share& share) {
    int64_t finished = 0;
    for (Range run; run = share.take_first(), run.begin < run.end;) {
      for (uint32_t task = run.begin; task < run.end; ++task, ++finished) run_task(task);
    }
    return finished;
  }

  void work(int self) {
    int64_t finished = drain(shares_[self]);
    Share& loot = shares_[size_ + self];
    for (int i = 1; i < 2 * size_; ++i) {
      const Range stolen = shares_[(self + i) % (2 * size_)].take_back_half();
      if (stolen.begin == stolen.end) continue;
      loot.assign({stolen.begin + 1, stolen.end});
      run_task(stolen.begin);
      finished += 1 + drain(loot);
      --i;  // there may be more
    }
    if (finished) unfinished_ -= finished;
  }

  void serve(int self) {
    uint64_t seen = 0;
    const auto has_news = [&] { return job_.load() != seen; };
    while (true) {
      if (!spin_until(has_news)) {
        std::unique_lock<std::mutex> lock(mutex_);
        ++sleepers_;
        wake_.wait(lock, has_news);
        --sleepers_;
      }
      seen = job_.load();
      if (stopping_) return;
      work(self);
    }
  }

  const int size_;
  std::vector<Share> shares_;  // what each thread was given, then what each has stolen
  std::vector<std::thread> workers_;
  std::mutex mutex_;
  std::condition_variable wake_;
  std::exception_ptr error_;
  alignas(128) std::atomic<uint64_t> job_{0};
  std::atomic<int> sleepers_{0};
  std::atomic<bool> stopping_{false};
  Task task_ = nullptr;
  const void* context_ = nullptr;
  alignas(128) std::atomic<int64_t> unfinished_{0};
};

std::mutex pool_mutex;  // one job at a time, whichever thread calls
Pool* pool = nullptr;   // started on first use; left running at exit
std::atomic<int> pool_size{1};

// A forked child has none of the workers, so it abandons the pool and starts its own.
const int fork_handlers = pthread_atfork([] { pool_mutex.lock(); }, [] { pool_mutex.unlock(); },
                                         [] {
                                           pool = nullptr;
                                           pool_mutex.unlock();
                                         });

}  // namespace

void set_num_threads(int count) {
  if (count < 1) throw std::invalid_argument("the thread count must be at least 1");
  if (count == pool_size) return;
  std::lock_guard<std::mutex> lock(pool_mutex);
  delete std::exchange(pool, nullptr);
  pool_size = count;
}

int num_threads() { return pool_size; }

void run_tasks(int64_t count, Task task, const void* context) {
  if (count <= 1 || pool_size == 1) {
    for (int64_t i = 0; i < count; ++i) task(context, i);
    return;
  }
  if (count > UINT32_MAX) throw std::invalid_argument("the operation is too large");
  std::lock_guard<std::mutex> lock(pool_mutex);
  if (!pool) pool = new Pool(pool_size);
  pool->run(count, task, context);
}

}  // namespace fd
