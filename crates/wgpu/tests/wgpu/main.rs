//! The wgpu back end against the suite, and its shaders against naga's Metal back end.

use std::sync::LazyLock;

use volano_wgpu::{Limits, Wgpu};

mod metal;

/// Tests share a device, and so its pipelines.
static WIDEST: LazyLock<Wgpu> = LazyLock::new(|| Wgpu::open().unwrap());
static AS_APPLE: LazyLock<Wgpu> = LazyLock::new(|| Wgpu::open_within(Limits::APPLE).unwrap());

mod wgpu {
    use super::*;

    volano_suite::backend_tests! {
        #[ignore = "needs Metal or Vulkan"]
        device: *WIDEST,
        tolerance: 1e-2,
    }

    #[test]
    #[ignore = "needs Metal or Vulkan"]
    fn streamed_experts() {
        volano_suite::streamed_experts(&*WIDEST);
    }

    #[test]
    #[ignore = "needs Metal or Vulkan"]
    fn unreadable_experts() {
        volano_suite::unreadable_experts(&*WIDEST);
    }
}

mod wgpu_as_apple {
    use super::*;

    volano_suite::backend_tests! {
        #[ignore = "needs Metal or Vulkan"]
        device: *AS_APPLE,
        tolerance: 1e-2,
    }
}

mod gpu {
    use super::*;

    #[test]
    #[ignore = "needs a GPU"]
    fn same_answer_at_published_widths() {
        volano_suite::same_answer_at_published_widths(&*WIDEST);
    }

    #[test]
    #[ignore = "needs a GPU"]
    fn tower_at_published_width() {
        volano_suite::tower_at_published_width(&*WIDEST, 1e-2);
    }
}
