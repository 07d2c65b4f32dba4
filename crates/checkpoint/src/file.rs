//! Opening and listing a model's files.

use std::{
    fs::{self, File},
    io::{self, ErrorKind},
    path::{Component, Path, PathBuf},
    sync::OnceLock,
};

use memmap2::{Mmap, MmapOptions};
use positioned_io::ReadAt;

use crate::CheckpointError;

/// The most bytes of a text file or of a header. The largest published ones are an eighth of it.
pub(crate) const MAX_TEXT_BYTES: u64 = 256 << 20;

const LFS_POINTER: &[u8] = b"version https://git-lfs";

/// An open file, read by position. Unlike a mapping, that keeps none of it in the process, and a
/// file that shrinks is an error instead of a signal.
#[derive(Debug)]
pub(crate) struct ModelFile {
    pub path: PathBuf,
    pub length: u64,
    pub file: File,
    mapping: OnceLock<Mmap>,
}

impl ModelFile {
    pub fn open(path: &Path) -> Result<Self, CheckpointError> {
        let metadata = fs::metadata(path).map_err(|cause| match cause.kind() {
            ErrorKind::NotFound => CheckpointError::MissingFile(path.to_owned()),
            _ => CheckpointError::io(path)(cause),
        })?;
        // Opening a pipe would wait for ever.
        if !metadata.is_file() {
            return Err(CheckpointError::io(path)(io::Error::other("it is not a regular file")));
        }
        let file = File::open(path).map_err(CheckpointError::io(path))?;
        let (length, mapping) = (metadata.len(), OnceLock::new());
        let file = Self { path: path.to_owned(), length, file, mapping };
        if file.starts_with(LFS_POINTER) {
            return Err(CheckpointError::LfsPointer(file.path));
        }
        Ok(file)
    }

    /// All its bytes, for weights whose rows are scattered too finely to read by position.
    #[expect(unsafe_code, reason = "it maps the file")]
    pub fn mapped(&self) -> io::Result<&[u8]> {
        if self.file.metadata()?.len() < self.length {
            return Err(ErrorKind::UnexpectedEof.into());
        }
        if let Some(mapping) = self.mapping.get() {
            return Ok(mapping);
        }
        // SAFETY: the mapping is read-only, and its bytes are only copied out as numbers. As with
        // any mapping, the file must not be changed while such a copy is under way.
        let mapping = unsafe { MmapOptions::new().len(self.length as usize).map(&self.file) }?;
        Ok(self.mapping.get_or_init(|| mapping))
    }

    pub fn starts_with(&self, magic: &[u8]) -> bool {
        self.read(0, magic.len() as u64, "its start").is_ok_and(|start| start == magic)
    }

    /// Checks that the bytes that hold `what` lie within the file.
    pub fn check_range(&self, start: u64, bytes: u64, what: &str) -> Result<(), CheckpointError> {
        if start.saturating_add(bytes) > self.length {
            return Err(CheckpointError::truncated(&self.path, what));
        }
        Ok(())
    }

    /// Reads a header or a text, which messages call `what`.
    pub fn read(&self, start: u64, bytes: u64, what: &str) -> Result<Vec<u8>, CheckpointError> {
        self.check_range(start, bytes, what)?;
        if bytes > MAX_TEXT_BYTES {
            let problem = format!("{what} is over the limit of {MAX_TEXT_BYTES} bytes");
            return Err(CheckpointError::corrupt(&self.path, problem));
        }
        let mut buffer = vec![0; bytes as usize];
        self.file.read_exact_at(start, &mut buffer).map_err(CheckpointError::io(&self.path))?;
        Ok(buffer)
    }
}

/// Reads UTF-8, or what a byte-order mark names.
pub(crate) fn read_text(path: &Path) -> Result<String, CheckpointError> {
    let file = ModelFile::open(path)?;
    let bytes = file.read(0, file.length, "its text")?;
    match encoding_rs::UTF_8.decode(&bytes) {
        (text, _, false) => Ok(text.into_owned()),
        _ => Err(CheckpointError::corrupt(path, "it is not UTF-8 text")),
    }
}

/// The files in a folder and `depth` levels below it, sorted, with `/` between a path's parts.
pub(crate) fn list(folder: &Path, depth: usize) -> Result<Vec<String>, CheckpointError> {
    let mut names = Vec::new();
    for entry in fs::read_dir(folder).map_err(CheckpointError::io(folder))? {
        let entry = entry.map_err(CheckpointError::io(folder))?;
        let name = entry.file_name().to_string_lossy().into_owned();
        if !entry.path().is_dir() {
            names.push(name);
        } else if depth > 0 {
            let inner = list(&entry.path(), depth - 1)?;
            names.extend(inner.iter().map(|inner| format!("{name}/{inner}")));
        }
    }
    names.sort();
    Ok(names)
}

/// Whether joining `name` to a folder gives a path inside that folder.
pub(crate) fn stays_inside(name: &str) -> bool {
    let mut parts = Path::new(name).components();
    !name.is_empty() && parts.all(|part| matches!(part, Component::Normal(_)))
}
