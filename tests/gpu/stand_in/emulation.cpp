// The scheduler behind `emulation.h`.

#include <math.h>
#include <string.h>
#include <ucontext.h>

#include <vector>

struct Index { unsigned x; };
extern "C" { Index threadIdx, blockIdx, blockDim, gridDim; }

namespace {
enum State { READY, AT_BARRIER, AT_SHUFFLE, ENDED };
struct Thread { ucontext_t context; State state; char value[8], *result; int size, lane; };

std::vector<Thread> threads(1024);
std::vector<char> stacks(1024 << 15);
ucontext_t scheduler;
void (*kernel)(const void*);
const void* parameter;

void stop(State state) {
  threads[threadIdx.x].state = state;
  swapcontext(&threads[threadIdx.x].context, &scheduler);
}

bool are_all(unsigned first, unsigned stop, State state) {
  for (unsigned t = first; t < stop; ++t)
    if (threads[t].state != state) return false;
  return true;
}

// False if threads wait for others that never come. The order alternates, to bring races out.
bool run_block() {
  for (unsigned t = 0; t < blockDim.x; ++t) {
    ucontext_t& context = threads[t].context;
    getcontext(&context);
    context.uc_stack = {&stacks[t << 15], 0, 1 << 15};
    makecontext(&context, [] { kernel(parameter), stop(ENDED); }, 0);
    threads[t].state = READY;
  }
  for (unsigned round = blockIdx.x; !are_all(0, blockDim.x, ENDED); ++round) {
    bool has_run = false;
    for (unsigned k = 0; k < blockDim.x; ++k) {
      threadIdx.x = round % 2 ? blockDim.x - 1 - k : k;
      if (threads[threadIdx.x].state == READY) has_run = true, swapcontext(&scheduler, &threads[threadIdx.x].context);
    }
    if (!has_run) return false;
    for (unsigned warp = 0; warp < blockDim.x; warp += 32)
      if (are_all(warp, warp + 32, AT_SHUFFLE))
        for (unsigned t = warp; t < warp + 32; ++t)
          memcpy(threads[t].result, threads[warp + threads[t].lane].value, threads[t].size), threads[t].state = READY;
    if (are_all(0, blockDim.x, AT_BARRIER))
      for (unsigned t = 0; t < blockDim.x; ++t) threads[t].state = READY;
  }
  return true;
}
}  // namespace

extern "C" {
void __syncthreads() { stop(AT_BARRIER); }

void exchange(void* value, int size, int lane) {
  Thread& own = threads[threadIdx.x];
  memcpy(own.value, value, own.size = size);
  own.result = static_cast<char*>(value), own.lane = lane;
  stop(AT_SHUFFLE);
}

bool launch(void (*function)(const void*), const void* words, unsigned blocks, unsigned count, bool waits) {
  kernel = function, parameter = words, gridDim.x = blocks, blockDim.x = count;
  for (blockIdx.x = 0; blockIdx.x < blocks; ++blockIdx.x) {
    if (waits && !run_block()) return false;
    for (threadIdx.x = 0; !waits && threadIdx.x < count; ++threadIdx.x) kernel(parameter);
  }
  return true;
}

double erfinv(double y) {  // by bisection
  if (!(fabs(y) < 1)) return fabs(y) == 1 ? y * INFINITY : NAN;
  double low = -7, high = 7;
  for (int turn = 0; turn < 200; ++turn) (erf((low + high) / 2) < y ? low : high) = (low + high) / 2;
  return y == 0 ? y : high;
}
float erfinvf(float y) { return erfinv(y); }
}
