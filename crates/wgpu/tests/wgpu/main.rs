//! The wgpu back end against the suite, and its shaders against naga's Metal back end.

use std::sync::LazyLock;

use volano_wgpu::{Limits, Wgpu};

mod buffers;
mod metal;

const WITHOUT_SUBGROUPS: Limits = Limits { subgroups: false, ..Limits::APPLE };

/// Tests share a device, and so its pipelines.
static AS_APPLE: LazyLock<Wgpu> = LazyLock::new(|| Wgpu::open_within(Limits::APPLE).unwrap());

mod wgpu {
    use super::*;

    volano_suite::backend_tests! {
        #[ignore = "needs Metal or Vulkan"]
        device: *AS_APPLE,
        tolerance: 1e-2,
    }

    #[test]
    #[ignore = "needs Metal or Vulkan"]
    fn streamed_experts() {
        volano_suite::streamed_experts(&*AS_APPLE);
        volano_suite::unreadable_experts(&*AS_APPLE);
    }

    /// Between them, these use both reductions in workgroups of every size.
    #[test]
    #[ignore = "needs Metal or Vulkan"]
    fn without_subgroups() {
        let device = Wgpu::open_within(WITHOUT_SUBGROUPS).unwrap();
        volano_suite::whole_model(&device, 1e-2);
        volano_suite::draws_follow_the_softmax(&device);
    }
}

mod gpu {
    use super::*;

    #[test]
    #[ignore = "needs a GPU"]
    fn same_answer_at_published_widths() {
        volano_suite::same_answer_at_published_widths(&Wgpu::open().unwrap());
    }

    #[test]
    #[ignore = "needs a GPU"]
    fn tower_at_published_width() {
        volano_suite::tower_at_published_width(&Wgpu::open().unwrap(), 1e-2);
    }
}
