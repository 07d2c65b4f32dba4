//! The back-end suite, on each instruction set.

use std::num::NonZeroUsize;

use volano_cpu::{Cpu, Isa};

fn cpu(isa: Isa) -> Cpu {
    Cpu::with_isa(isa, NonZeroUsize::new(2)).expect("this processor lacks the instruction set")
}

/// AVX-512 where the processor has it.
mod fastest {
    volano_suite::backend_tests! { device: super::Cpu::new(None), tolerance: 2e-2 }
}

#[cfg(target_arch = "x86_64")]
mod avx2 {
    volano_suite::backend_tests! { device: super::cpu(super::Isa::Avx2), tolerance: 2e-2 }
}

mod portable {
    volano_suite::backend_tests! { device: super::cpu(super::Isa::Portable), tolerance: 2e-2 }
}
