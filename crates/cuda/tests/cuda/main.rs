//! The CUDA back end against the suite, and its kernels against NVRTC.

use volano_cuda::{Chip, Cuda};

mod compile;

const A100: Chip = Chip { capability: 80, processors: 108, shared_bytes: 163 << 10 };
const RTX_3090: Chip = Chip { capability: 86, processors: 82, shared_bytes: 99 << 10 };
const H100: Chip = Chip { capability: 90, processors: 132, shared_bytes: 227 << 10 };
const RTX_5090: Chip = Chip { capability: 120, processors: 170, shared_bytes: 99 << 10 };

mod gpu {
    use super::*;

    volano_suite::backend_tests! {
        #[ignore = "needs a GPU"]
        device: Cuda::open(0).unwrap(),
        tolerance: 1e-2,
    }

    #[test]
    #[ignore = "needs a GPU"]
    fn same_answer_at_published_widths() {
        volano_suite::same_answer_at_published_widths(&Cuda::open(0).unwrap());
    }

    #[test]
    #[ignore = "needs a GPU"]
    fn streamed_experts() {
        volano_suite::streamed_experts(&Cuda::open(0).unwrap());
    }

    #[test]
    #[ignore = "needs a GPU"]
    fn unreadable_experts() {
        volano_suite::unreadable_experts(&Cuda::open(0).unwrap());
    }

    #[test]
    #[ignore = "needs a GPU"]
    fn tower_at_published_width() {
        volano_suite::tower_at_published_width(&Cuda::open(0).unwrap(), 1e-2);
    }
}

/// The oldest instructions, with the least shared memory.
mod gpu_as_ampere {
    use super::*;

    volano_suite::backend_tests! {
        #[ignore = "needs a GPU"]
        device: Cuda::open(0).unwrap().imitating(RTX_3090),
        tolerance: 1e-2,
    }
}
