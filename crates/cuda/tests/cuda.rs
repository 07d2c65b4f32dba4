//! The CUDA back end against the suite, and its kernels against NVRTC.

use std::collections::BTreeSet;

use volano_cuda::{Chip, Cuda};
use volano_program::{Capacity, Encoding};
use volano_suite::Decoder;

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

#[test]
#[ignore = "needs NVRTC"]
fn every_kernel_compiles() {
    let capacity = |tokens| Capacity {
        slots: 1,
        pages: 1,
        context: 64,
        prompt_tokens: tokens,
        outputs: 1,
        queued_steps: 1,
    };
    let decoder = |encoding, head_width| Decoder {
        width: 256,
        feed_forward: 256,
        heads: 4,
        head_width,
        encoding,
        layers: 1,
        ..Decoder::default()
    };
    let mut programs: Vec<_> = Encoding::ALL
        .iter()
        .map(|&encoding| (decoder(encoding, 64).program(), capacity(1)))
        .collect();
    programs.push((decoder(Encoding::ALL[6], 128).program(), capacity(4096)));
    programs.push((
        Decoder { up_encoding: Some(Encoding::ALL[5]), ..Decoder::default() }.program(),
        capacity(1),
    ));

    let folder = std::fs::read_dir("kernels").unwrap();
    let files = folder.map(|entry| entry.unwrap().file_name().into_string().unwrap());
    let kernels: BTreeSet<String> =
        files.filter_map(|name| name.strip_suffix(".cu").map(String::from)).collect();
    for chip in [H100, A100, RTX_5090] {
        let compiled = programs.iter().flat_map(|(program, capacity)| {
            volano_cuda::compile(program, capacity, chip)
                .unwrap_or_else(|error| panic!("{chip:?}: {error}"))
        });
        assert_eq!(compiled.map(String::from).collect::<BTreeSet<_>>(), kernels, "{chip:?}");
    }
}
