// The device's side of an errand, in which a step asks the host for something. `courier.rs` has
// the host's.
#pragma once
#include "common.cuh"

// In the host's memory.
struct Bell {
  // The number of the latest request, and twice that of the latest answer plus whether it went well.
  u32 rung, answered;
};

// The latest request, in the device's memory.
struct Ticket {
  u64 deadline;
  u32 number;
};

struct Desk {
  Bell* bell;
  u32* request;
  const u32* reply;
  Ticket* ticket;

  // Sends the request. Called by one thread, after a synchronisation with those that wrote it.
  INLINE void ring() const {
    const u32 number = __ldcg(&ticket->number) + 1;
    *ticket = {now() + PATIENCE_NANOSECONDS, number};
    asm volatile("st.release.sys.u32 [%0], %1;" ::"l"(&bell->rung), "r"(number) : "memory");
  }

  // Waits for the reply, which is then read with `__ldcv`. It is false if the host failed or took
  // too long. Called by one thread, in the kernel that rang or in one that has awaited its input.
  INLINE bool await_reply() const {
    const u32 number = __ldcg(&ticket->number);
    const u64 deadline = __ldcg(&ticket->deadline);
    for (;; __nanosleep(200)) {
      u32 answered;
      asm volatile("ld.acquire.sys.u32 %0, [%1];" : "=r"(answered) : "l"(&bell->answered) : "memory");
      if (answered / 2 == number % (1u << 31)) return answered % 2;
      if (now() > deadline) return false;
    }
  }

 private:
  static INLINE u64 now() {
    u64 nanoseconds;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(nanoseconds));
    return nanoseconds;
  }
};
