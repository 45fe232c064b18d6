// Sharing text among threads. They live for one call, so a forked child has no pool to wait for.
#pragma once

#include <algorithm>
#include <atomic>
#include <exception>
#include <system_error>
#include <thread>
#include <vector>

namespace gpt2rt::bpe {

// What a thread takes at a time: about 300 microseconds of work, ten times what starting a thread costs.
inline constexpr size_t kTaskBytes = size_t{1} << 17;

// Calls `work(thread, task)` for each task below `tasks`, with `thread` below `threads`; the caller is thread 0.
// An exception stops the tasks that have not begun, and is rethrown here.
template <class Work>
void parallel_for(size_t tasks, size_t threads, Work work) {
  std::atomic<size_t> next = 0;
  std::atomic_flag failed;
  std::exception_ptr error;
  const auto run = [&](size_t thread) {
    try {
      for (size_t task; (task = next++) < tasks;) work(thread, task);
    } catch (...) {
      next = tasks;
      if (!failed.test_and_set()) error = std::current_exception();
    }
  };

  threads = std::min(threads, tasks);
  std::vector<std::thread> helpers;
  helpers.reserve(threads);
  try {
    for (size_t thread = 1; thread < threads; ++thread) helpers.emplace_back(run, thread);
  } catch (const std::system_error&) {
    // The system has no more threads to give. Those that did start take all the tasks.
  }
  run(0);
  for (std::thread& helper : helpers) helper.join();
  if (error) std::rethrow_exception(error);
}

}  // namespace gpt2rt::bpe
