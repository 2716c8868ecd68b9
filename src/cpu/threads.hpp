// Spreads tasks over the caller's thread pool, or over OpenMP's.
#pragma once

#include "fourge/fourge.h"

namespace fourge::cpu {

struct Tasks {
  int64_t count;
  int64_t cycles_each;     // a rough guess, which keeps small jobs on the calling thread
  int64_t unevenness = 1;  // how many times dearer one task may be than another
};

void run_ranges(const fourge_context& context, Tasks tasks, void (*body)(int64_t, int64_t, const void*),
                const void* state);

// Calls body(task) once for each task. Which thread takes which task varies from call to call.
template <class Body>
void for_each_task(const fourge_context& context, Tasks tasks, const Body& body) {
  const auto run_range = [](int64_t begin, int64_t end, const void* state) {
    for (int64_t task = begin; task < end; ++task) (*static_cast<const Body*>(state))(task);
  };
  run_ranges(context, tasks, run_range, &body);
}

// Calls body(batch, row) for each row, where an element takes about a cycle.
template <class Body>
void for_each_row(const fourge_context& context, const fourge_tensor& tensor, const Body& body) {
  for_each_task(context, {tensor.batches * tensor.rows, tensor.columns},
                [&](int64_t index) { body(index / tensor.rows, index % tensor.rows); });
}

}  // namespace fourge::cpu
