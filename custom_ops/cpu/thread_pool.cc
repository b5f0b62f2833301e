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

// One thread's remaining tasks. The owner takes from the front and the others from the back.
class alignas(128) Share {
 public:
  void assign(uint64_t begin, uint64_t end) { range_.store(begin << 32 | end, std::memory_order_release); }

  // Returns -1 if no task is left.
  int64_t take(bool front) {
    uint64_t range = range_.load(std::memory_order_relaxed);
    while (true) {
      const uint32_t begin = range >> 32, end = range;
      if (begin == end) return -1;
      const uint64_t rest = front ? range + (uint64_t{1} << 32) : range - 1;
      if (range_.compare_exchange_weak(range, rest)) return front ? begin : end - 1;
    }
  }

 private:
  std::atomic<uint64_t> range_{0};
};

// A job ends when its tasks have, not when every thread has shown up: a worker that is asleep or
// descheduled delays nothing, because the others take its share.
class Pool {
 public:
  explicit Pool(int size) : shares_(size) {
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
    const int64_t size = shares_.size();
    for (int64_t i = 0; i < size; ++i) {
      shares_[i].assign(ceil_div(count * i, size), ceil_div(count * (i + 1), size));
    }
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
  void work(size_t self) {
    int64_t finished = 0;
    for (size_t i = 0; i < shares_.size(); ++i) {
      Share& share = shares_[(self + i) % shares_.size()];
      for (int64_t index; (index = share.take(i == 0)) >= 0; ++finished) {
        try {
          task_(context_, index);
        } catch (...) {
          std::lock_guard<std::mutex> lock(mutex_);
          if (!error_) error_ = std::current_exception();
        }
      }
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

  std::vector<Share> shares_;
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
