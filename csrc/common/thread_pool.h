// The threads of a build without OpenMP.
#pragma once

#include <unistd.h>

#include <atomic>
#include <condition_variable>
#include <functional>
#include <mutex>
#include <thread>
#include <vector>

namespace geomops {

class ThreadPool {
 public:
  // Runs body(worker) for each worker, the first of them on the calling thread. The body may not throw.
  static void run(int workers, const std::function<void(int)>& body) {
    if (workers <= 1) return body(0);
    // Each calling thread has a pool of its own, as under OpenMP, so that calls never wait for each other.
    thread_local Owner owner;
    owner.pool().share(workers, body);
  }

 private:
  // A forked process has none of its parent's threads, so it can neither use nor join that pool.
  struct Owner {
    ThreadPool* current = nullptr;
    pid_t process = 0;

    ThreadPool& pool() {
      if (process != getpid()) current = new ThreadPool, process = getpid();
      return *current;
    }
    ~Owner() {
      if (process == getpid()) delete current;
    }
  };

  ~ThreadPool() {
    start_round(0, nullptr);
    for (std::thread& thread : threads_) thread.join();
  }

  void share(int workers, const std::function<void(int)>& body) {
    for (int worker = threads_.size() + 1; worker < workers; ++worker)
      threads_.emplace_back(&ThreadPool::serve, this, worker, round_.load());
    busy_ = workers - 1;
    start_round(workers, &body);
    body(0);
    wait_until([&] { return busy_ == 0; });
  }

  // A round without a body ends the threads.
  void start_round(int workers, const std::function<void(int)>* body) {
    std::lock_guard lock(mutex_);
    workers_ = workers, body_ = body, ++round_;
    changed_.notify_all();
  }

  void serve(int worker, uint64_t seen) {
    for (;;) {
      std::unique_lock lock = wait_until([&] { return round_ != seen; });
      seen = round_;
      if (!body_) return;
      if (worker >= workers_) continue;
      lock.unlock();
      (*body_)(worker);
      lock.lock();
      if (--busy_ == 0) changed_.notify_all();
    }
  }

  // A kernel's next stage usually comes sooner than a sleeping thread could wake.
  template <class Condition>
  std::unique_lock<std::mutex> wait_until(Condition holds) {
    for (int tries = 0; tries < 200 && !holds(); ++tries) std::this_thread::yield();
    std::unique_lock lock(mutex_);
    changed_.wait(lock, holds);
    return lock;
  }

  std::vector<std::thread> threads_;
  std::mutex mutex_;
  std::condition_variable changed_;
  std::atomic<uint64_t> round_{0};
  std::atomic<int> busy_{0};
  int workers_ = 0;
  const std::function<void(int)>* body_ = nullptr;
};

}  // namespace geomops
