//! Reads that bypass the system's file cache.

use std::fs::{self, File};

use safetensors::{Dtype, tensor::TensorView};
use volano_checkpoint::Checkpoint;
use volano_program::EncodedRows;

use crate::assert_says;

#[test]
fn they_give_any_rows_and_an_error_once_the_file_has_shrunk() {
    const ROW_BYTES: usize = 2 * 1001;
    // The system's temporary folder may be in memory, where nothing is bypassed.
    let folder = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    let path = folder.path().join("model.safetensors");
    let bytes: Vec<u8> = (0..2500 * ROW_BYTES).map(|index| (index % 251) as u8).collect();
    let tensor = TensorView::new(Dtype::BF16, vec![2500, 1001], &bytes).unwrap();
    fs::write(&path, safetensors::serialize([("w", tensor)], None).unwrap()).unwrap();
    fs::write(folder.path().join("config.json"), "{}").unwrap();
    let matrix = Checkpoint::open_path(folder.path()).unwrap().matrix("w", 2500, 1001).unwrap();

    let mut read = EncodedRows { bypasses_cache: true, ..EncodedRows::default() };
    for rows in [0..2500, 7..100, 3..4, 2400..2500] {
        matrix.read(rows.clone(), &mut read).unwrap();
        assert!(read.codes == bytes[rows.start * ROW_BYTES..rows.end * ROW_BYTES], "{rows:?}");
    }
    File::options().write(true).open(&path).unwrap().set_len(2450 * ROW_BYTES as u64).unwrap();
    assert_says(matrix.read(2400..2500, &mut read), &["tensor w", "model.safetensors"]);
}
