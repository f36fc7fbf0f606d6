// Parallel loops, on torch's OpenMP threads where the build has OpenMP.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <exception>
#include <memory>

#include "common/kernel.h"

#ifdef _OPENMP
#include <omp.h>
#else
#include "common/thread_pool.h"
#endif

namespace geomops {

// Work of fewer cycles than this takes less time than waking the other threads.
constexpr double kCyclesWorthThreads = 20000;

// How many workers share `count` tasks of about `cycles` each. Inside a worker this is 1.
inline int workers_for(int64_t count, double cycles) {
  const double useful = std::min<double>(count, 2 * count * cycles / kCyclesWorthThreads);
  return std::clamp<double>(useful, 1, context.threads);
}

// Runs body(worker) for each worker, and rethrows the first exception.
template <class Body>
void run_workers(int workers, Body body) {
  if (workers == 1) return body(0);
  const Context caller = context;
  std::exception_ptr error;
  std::atomic<bool> failed{false};
  const auto guarded = [&](int worker) {
    context.threads = 1;
    try {
      body(worker);
    } catch (...) {
      if (!failed.exchange(true)) error = std::current_exception();
    }
  };
#ifdef _OPENMP
  // The team always has torch's size: another size makes OpenMP rebuild the shared pool.
#pragma omp parallel num_threads(caller.threads)
  for (int worker = omp_get_thread_num(); worker < workers; worker += omp_get_num_threads()) guarded(worker);
#else
  const int team = std::min(workers, caller.threads);
  ThreadPool::run(team, [&](int first) {
    for (int worker = first; worker < workers; worker += team) guarded(worker);
  });
#endif
  context = caller;
  if (error) std::rethrow_exception(error);
}

// Gives each worker one fixed range of tasks: body(begin, end, worker).
template <class Body>
void parallel_ranges(int64_t count, int workers, Body body) {
  if (count == 0) return;
  run_workers(workers, [&](int w) { body(count * w / workers, count * (w + 1) / workers, w); });
}

// body(task) for tasks of equal cost.
template <class Body>
void parallel_for(int64_t count, double cycles, Body body) {
  parallel_ranges(count, workers_for(count, cycles), [&](int64_t begin, int64_t end, int) {
    for (int64_t task = begin; task < end; ++task) body(task);
  });
}

// body(task, worker) for tasks of uneven cost, each taken by whichever worker is free.
template <class Body>
void parallel_queue(int64_t count, int workers, Body body) {
  std::atomic<int64_t> next{0};
  run_workers(workers, [&](int worker) {
    for (int64_t task; (task = next++) < count;) body(task, worker);
  });
}

// Workers for an outer loop: 1 when its few items would leave threads idle that inner loops can use.
inline int outer_workers(int64_t items, double cycles) {
  const bool even = items % context.threads == 0 || items >= 8 * context.threads;
  return even || cycles < 4 * kCyclesWorthThreads ? workers_for(items, cycles) : 1;
}

// Sums the workers' equally sized parts, in a fixed order, into the first.
template <class T>
void sum_parts(T* parts, int workers, int64_t size) {
  constexpr int64_t kBlock = 4096;
  parallel_for(ceil_div(size, kBlock), workers * 500, [&](int64_t block) {
    for (int worker = 1; worker < workers; ++worker) {
      for (int64_t i = block * kBlock, end = std::min(size, i + kBlock); i < end; ++i)
        parts[i] += parts[worker * size + i];
    }
  });
}

// Uninitialised scratch memory on a cache line.
template <class T>
class Buffer {
 public:
  explicit Buffer(int64_t count) : memory_(new char[count * sizeof(T) + 64]) {
    data_ = reinterpret_cast<T*>(round_up(reinterpret_cast<intptr_t>(memory_.get()), 64));
    advise_huge_pages(data_, count * sizeof(T));
  }
  Buffer(int64_t count, T value) : Buffer(count) { std::fill_n(data_, count, value); }
  T* data() const { return data_; }
  T& operator[](int64_t index) const { return data_[index]; }

 private:
  std::unique_ptr<char[]> memory_;
  T* data_;
};

}  // namespace geomops
