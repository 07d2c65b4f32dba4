//! Who may use the server: the checks on `Host`, `Origin` and the API key.

use std::{fmt, net::IpAddr};

use axum::extract::{Request, State};
use axum::http::{HeaderMap, HeaderValue, Method, StatusCode, header, uri::Authority};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use subtle::ConstantTimeEq;

use crate::{Server, failure::Failure, page, routes::HEALTH};

const ANY: &str = "*";

/// Who may use a server. By default that is any program that can reach it, and no web page but
/// its own.
#[derive(Clone, Default)]
pub struct Access {
    /// If set, every route but `/health` and the chat page's files needs it, as a bearer token or
    /// in `x-api-key`.
    pub api_key: Option<String>,
    /// Names that the server may be called by, beside `localhost` and its addresses. `*` is any.
    pub hosts: Vec<String>,
    /// Web pages that may call it, such as `https://chat.example.com`. `*` is any.
    pub origins: Vec<String>,
}

impl fmt::Debug for Access {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut fields = f.debug_struct("Access");
        fields.field("hosts", &self.hosts).field("origins", &self.origins).finish_non_exhaustive()
    }
}

impl Access {
    /// A web page can point a name of its own at this machine, but not an address.
    fn knows_host(&self, authority: &str, bound: IpAddr) -> bool {
        let Ok(authority) = authority.parse::<Authority>() else { return false };
        let host = authority.host();
        let is_ours = match host.trim_matches(['[', ']']).parse::<IpAddr>() {
            Ok(address) => address.is_loopback() || !bound.is_loopback(),
            Err(_) => host.eq_ignore_ascii_case("localhost"),
        };
        is_ours || lists(&self.hosts, host) || lists(&self.hosts, authority.as_str())
    }

    /// The chat page's origin is the host that it asks for, if that is known to be this server.
    fn admits_origin(&self, origin: &str, known_host: Option<&str>) -> bool {
        let authority = origin.strip_prefix("http://").or(origin.strip_prefix("https://"));
        let is_own = authority.is_some() && authority == known_host;
        is_own || lists(&self.origins, origin) || lists(&self.origins, ANY)
    }

    fn admits_key(&self, headers: &HeaderMap) -> bool {
        let Some(key) = &self.api_key else { return true };
        let bearer = headers.get(header::AUTHORIZATION).and_then(|value| {
            let (scheme, token) = value.as_bytes().split_at_checked("bearer ".len())?;
            scheme.eq_ignore_ascii_case(b"bearer ").then_some(token.trim_ascii())
        });
        let mut offered = bearer.into_iter().chain(headers.get("x-api-key").map(|v| v.as_bytes()));
        offered.any(|offer| offer.ct_eq(key.as_bytes()).into())
    }
}

fn lists(allowed: &[String], name: &str) -> bool {
    allowed.iter().any(|entry| entry.trim_end_matches('/').eq_ignore_ascii_case(name))
}

/// Stands before every route, known or not.
pub async fn guard(
    State((server, bound)): State<(Server, IpAddr)>,
    request: Request,
    next: Next,
) -> Response {
    let access = &server.settings().access;
    let (headers, uri) = (request.headers(), request.uri());
    let text = |value: &HeaderValue| String::from_utf8_lossy(value.as_bytes()).into_owned();

    let host = headers.get(header::HOST).map(text);
    let known_host = host.as_deref().filter(|host| access.knows_host(host, bound));
    if let Some(host) = host.as_ref().filter(|_| known_host.is_none() && !lists(&access.hosts, ANY))
    {
        return Failure::ForeignHost(host.clone()).respond(uri);
    }
    let origin = headers.get(header::ORIGIN).cloned();
    if let Some(origin) = origin.as_ref().map(text).filter(|o| !access.admits_origin(o, known_host))
    {
        return Failure::ForeignOrigin(origin).respond(uri);
    }

    // A browser asks leave before it sends the key.
    let mut response = if origin.is_some() && request.method() == Method::OPTIONS {
        preflight(headers)
    } else if is_public(uri.path()) || access.admits_key(headers) {
        next.run(request).await
    } else {
        Failure::WrongKey.respond(uri)
    };
    if let Some(origin) = origin {
        response.headers_mut().extend([
            (header::ACCESS_CONTROL_ALLOW_ORIGIN, origin),
            (header::ACCESS_CONTROL_EXPOSE_HEADERS, header::RETRY_AFTER.into()),
            (header::VARY, header::ORIGIN.into()),
        ]);
    }
    response
}

fn is_public(path: &str) -> bool {
    path == HEALTH || page::FILES.iter().any(|file| file.path == path)
}

fn preflight(headers: &HeaderMap) -> Response {
    let wanted = headers.get(header::ACCESS_CONTROL_REQUEST_HEADERS).cloned();
    let allowed = wanted.map(|wanted| [(header::ACCESS_CONTROL_ALLOW_HEADERS, wanted)]);
    let methods = [(header::ACCESS_CONTROL_ALLOW_METHODS, "GET, POST")];
    (StatusCode::NO_CONTENT, methods, allowed, ()).into_response()
}
