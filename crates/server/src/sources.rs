//! Where the images of a request may come from, beside its own body.

use std::net::{IpAddr, SocketAddr};
use std::path::{Path, PathBuf};
use std::time::Duration;

use base64::Engine;
use base64::engine::general_purpose::STANDARD_PAD_INDIFFERENT;
use percent_encoding::percent_decode_str;
use ureq::unversioned::resolver::{DefaultResolver, ResolvedSocketAddrs, Resolver};
use ureq::unversioned::transport::{DefaultConnector, NextTimeout};
use ureq::{Agent, config::Config, http::Uri};
use volano_chat::{Image, ImageError};
use volano_checkpoint::Hub;

const MAX_REDIRECTS: u32 = 5;
/// The most in all the images of one request. A short body can name large files, and a small file
/// can take a second to decode.
pub const MAX_TOTAL_BYTES: usize = 256 << 20;
pub const MAX_TOTAL_PIXELS: u64 = 1 << 29;

/// What a server may fetch or open for a request. By default that is nothing, and images come as
/// `data:` URLs or base64.
#[derive(Clone, Debug)]
pub struct ImageSources {
    /// The hosts of `http` and `https` URLs, as `name` for the scheme's own port or `name:port`.
    /// `*` is any. An address that is not public is reached only if it is itself in the list.
    pub hosts: Vec<String>,
    /// The folders under which `file:` URLs may lead.
    pub folders: Vec<PathBuf>,
    /// How long all the fetching for one request may take.
    pub timeout: Duration,
}

impl Default for ImageSources {
    fn default() -> Self {
        Self { hosts: Vec::new(), folders: Vec::new(), timeout: Duration::from_secs(20) }
    }
}

/// Why a part of a message gives no image for the model.
#[derive(Debug, thiserror::Error)]
pub enum SourceError {
    #[error("it has no URL and no data, and this server stores no files")]
    Missing,
    #[error("its URL must start with data:, http:, https: or file:")]
    Scheme,
    #[error("its data is not base64")]
    NotBase64,
    #[error("this server does not fetch from {0}; send the image's data, or see --image-host")]
    Host(String),
    #[error("{0} is not at a public address; send the image's data, or see --image-host")]
    Address(String),
    #[error("it could not be fetched ({0})")]
    Fetch(ureq::Error),
    #[error("it is not a file that this server may open; send its data, or see --image-folder")]
    File,
    #[error(
        "a request's images may have {} MiB and {MAX_TOTAL_PIXELS} pixels in all; scale them down",
        MAX_TOTAL_BYTES >> 20
    )]
    TooMuch,
    #[error(transparent)]
    Image(#[from] ImageError),
}

impl ImageSources {
    /// The image at `url`, in a request that has spent `elapsed` on others.
    pub(crate) fn load(&self, url: &str, elapsed: Duration) -> Result<Image, SourceError> {
        let (scheme, rest) = url.split_once(':').ok_or(SourceError::Scheme)?;
        match scheme.to_ascii_lowercase().as_str() {
            "data" => from_base64(rest.split_once(";base64,").ok_or(SourceError::NotBase64)?.1),
            "http" | "https" => self.fetch(url, self.timeout.saturating_sub(elapsed)),
            "file" => Ok(Image::open(self.allowed_file(rest).ok_or(SourceError::File)?)?),
            _ => Err(SourceError::Scheme),
        }
    }

    /// Links are followed first. The answer does not tell a client which other files exist.
    fn allowed_file(&self, url: &str) -> Option<PathBuf> {
        let path = percent_decode_str(url.strip_prefix("//").unwrap_or(url)).decode_utf8().ok()?;
        let is_local =
            !self.folders.is_empty() && !path.starts_with(r"\\") && !path.starts_with("//");
        let path = is_local.then(|| Path::new(&*path).canonicalize().ok())??;
        let mut folders = self.folders.iter().filter_map(|folder| folder.canonicalize().ok());
        (folders.any(|folder| path.starts_with(folder)) && path.is_file()).then_some(path)
    }

    fn fetch(&self, url: &str, timeout: Duration) -> Result<Image, SourceError> {
        let config = Agent::config_builder()
            .tls_config(Hub::tls())
            .user_agent(concat!("volano/", env!("CARGO_PKG_VERSION")))
            // A proxy would resolve names where they cannot be checked.
            .proxy(None)
            .max_redirects(MAX_REDIRECTS)
            .timeout_global(Some(timeout));
        let gate = Gate(self.hosts.clone());
        let agent = Agent::with_parts(config.build(), DefaultConnector::new(), gate);
        let response = agent.get(url).call().map_err(|error| match error {
            ureq::Error::Other(own) if own.is::<SourceError>() => {
                *own.downcast().expect("its type was just checked")
            }
            error => SourceError::Fetch(error),
        })?;
        if response.body().content_length() > Some(Image::MAX_BYTES as u64) {
            return Err(ImageError::TooManyBytes.into());
        }
        Ok(Image::read(response.into_body().into_reader())?)
    }
}

pub(crate) fn from_base64(text: &str) -> Result<Image, SourceError> {
    // The `base64` command, for one, breaks its lines.
    let digits: String = text.lines().collect();
    STANDARD_PAD_INDIFFERENT.decode(digits).map(Image::new).map_err(|_| SourceError::NotBase64)
}

/// Checks a host and its addresses. Each connection, a redirect's too, goes to what this returns,
/// so a name cannot change its address between the check and the use.
#[derive(Debug)]
struct Gate(Vec<String>);

impl Gate {
    fn lists(&self, host: &str, uri: &Uri) -> bool {
        let usual = if uri.scheme_str() == Some("https") { 443 } else { 80 };
        let port = uri.port_u16().unwrap_or(usual);
        let is_listed = |name: &str| self.0.iter().any(|entry| entry.eq_ignore_ascii_case(name));
        is_listed(&format!("{host}:{port}")) || port == usual && is_listed(host)
    }
}

impl Resolver for Gate {
    fn resolve(
        &self,
        uri: &Uri,
        config: &Config,
        timeout: NextTimeout,
    ) -> Result<ResolvedSocketAddrs, ureq::Error> {
        let refusal = |error: SourceError| Err(ureq::Error::Other(error.into()));
        let host = uri.host().unwrap_or_default();
        if !self.lists(host, uri) && !self.0.iter().any(|entry| entry == "*") {
            return refusal(SourceError::Host(host.to_owned()));
        }
        let is_allowed = |address: &&SocketAddr| match address.ip() {
            ip if is_public(ip) => true,
            IpAddr::V4(ip) => self.lists(&ip.to_string(), uri),
            IpAddr::V6(ip) => self.lists(&format!("[{ip}]"), uri),
        };
        let (found, mut allowed) =
            (DefaultResolver::default().resolve(uri, config, timeout)?, self.empty());
        found.iter().filter(is_allowed).for_each(|&address| allowed.push(address));
        if allowed.is_empty() {
            refusal(SourceError::Address(host.to_owned()))
        } else {
            Ok(allowed)
        }
    }
}

/// Whether an address is outside the ranges that are set aside, and those that tunnel into them.
fn is_public(address: IpAddr) -> bool {
    match address.to_canonical() {
        IpAddr::V4(ip) => {
            let is_reserved = matches!(
                ip.octets(),
                [0 | 224.., ..] | [100, 64..128, ..] | [192, 0, 0, _] | [198, 18..20, ..]
            );
            !(is_reserved
                || ip.is_private()
                || ip.is_loopback()
                || ip.is_link_local()
                || ip.is_documentation())
        }
        IpAddr::V6(ip) => {
            let [first, second, ..] = ip.segments();
            let is_reserved = matches!((first, second), (0x2001, ..0x200 | 0xdb8) | (0x2002, _));
            (0x2000..0x3fff).contains(&first) && !is_reserved
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_addresses_of_the_open_internet_are_public() {
        let public = |address: &&str| is_public(address.parse().unwrap());
        let inside = "0.0.0.0 10.1.2.3 100.64.0.1 127.0.0.2 169.254.1.1 172.31.0.1 192.168.0.1 \
            198.19.0.1 224.0.0.1 255.255.255.255 :: ::1 ::ffff:10.0.0.1 64:ff9b::a00:1 2001::1 \
            2002:a00:1:: fd00::1 fe80::1 ff02::1";
        assert_eq!(inside.split(' ').find(public), None);
        let outside = ["11.0.0.1", "100.128.0.1", "172.32.0.1", "::ffff:11.0.0.1", "2a00::1"];
        assert!(outside.iter().all(public));
    }
}
