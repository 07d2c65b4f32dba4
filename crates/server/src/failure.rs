//! Why a request gets no answer, in the words and shapes that each kind of client looks for.

use axum::http::{HeaderValue, StatusCode, Uri, header};
use axum::response::Response;
use serde_json::{Value, json};
use volano_chat::{Refusal, RequestError};
use volano_engine::EngineError;

use crate::{body, routes::MESSAGES};

#[derive(Debug, thiserror::Error)]
pub enum Failure {
    #[error("{0}")]
    BadRequest(String),
    #[error("`{path}` {problem}")]
    BadField { path: String, problem: String },
    #[error(
        "this model's maximum context length is {context} tokens, but the prompt has at least \
         {tokens}; shorten it"
    )]
    Overflow { tokens: usize, context: usize },
    #[error("the body is larger than the limit of {} MiB", body::MAX_BYTES >> 20)]
    TooLarge,
    #[error("the body stopped coming, or came too slowly; send the request again")]
    TooSlow,
    #[error("the API key is missing or wrong; send it as a bearer token or in x-api-key")]
    WrongKey,
    #[error("the host {0:?} is not allowed; start the server with --allow-host to accept it")]
    ForeignHost(String),
    #[error("the origin {0:?} is not allowed; start the server with --allow-origin to accept it")]
    ForeignOrigin(String),
    #[error("there is no route {0}")]
    NoRoute(String),
    #[error("this route does not take that method")]
    WrongMethod,
    #[error("too many requests are waiting; try again shortly")]
    QueueFull,
    #[error("the model is still loading")]
    Loading,
    #[error("{0}")]
    Down(String),
    #[error(transparent)]
    Engine(EngineError),
    #[error("the server met a bug while it worked on this request")]
    Panicked,
}

impl From<RequestError> for Failure {
    fn from(error: RequestError) -> Self {
        match error.refusal() {
            Refusal::BadRequest => Self::BadRequest(error.to_string()),
            Refusal::ContextOverflow { tokens, context } => Self::Overflow { tokens, context },
            Refusal::QueueFull => Self::QueueFull,
            Refusal::EngineFailure => Self::Down(error.to_string()),
        }
    }
}

impl From<EngineError> for Failure {
    fn from(error: EngineError) -> Self {
        match error {
            // The grammar is the client's, and would fail again on a retry.
            EngineError::Constraint(_) => Self::BadRequest(error.to_string()),
            _ => Self::Engine(error),
        }
    }
}

impl Failure {
    /// The status, and OpenAI's `code`.
    pub fn class(&self) -> (StatusCode, &'static str) {
        match self {
            Self::BadRequest(_) | Self::BadField { .. } => {
                (StatusCode::BAD_REQUEST, "invalid_request")
            }
            Self::Overflow { .. } => (StatusCode::BAD_REQUEST, "context_length_exceeded"),
            Self::TooLarge => (StatusCode::PAYLOAD_TOO_LARGE, "request_too_large"),
            Self::TooSlow => (StatusCode::REQUEST_TIMEOUT, "request_timeout"),
            Self::WrongKey => (StatusCode::UNAUTHORIZED, "invalid_api_key"),
            Self::ForeignHost(_) => (StatusCode::FORBIDDEN, "host_not_allowed"),
            Self::ForeignOrigin(_) => (StatusCode::FORBIDDEN, "origin_not_allowed"),
            Self::NoRoute(_) => (StatusCode::NOT_FOUND, "not_found"),
            Self::WrongMethod => (StatusCode::METHOD_NOT_ALLOWED, "method_not_allowed"),
            Self::QueueFull => (StatusCode::TOO_MANY_REQUESTS, "rate_limit_exceeded"),
            Self::Loading => (StatusCode::SERVICE_UNAVAILABLE, "model_loading"),
            Self::Down(_) => (StatusCode::SERVICE_UNAVAILABLE, "engine_failed"),
            Self::Engine(_) | Self::Panicked => (StatusCode::INTERNAL_SERVER_ERROR, "server_error"),
        }
    }

    /// The `type` in both vendors' errors.
    fn kind(&self) -> &'static str {
        match self.class().0.as_u16() {
            401 => "authentication_error",
            403 => "permission_error",
            404 => "not_found_error",
            413 => "request_too_large",
            429 => "rate_limit_error",
            500.. => "api_error",
            _ => "invalid_request_error",
        }
    }

    pub fn openai(&self) -> Value {
        let param = if let Self::BadField { path, .. } = self { Some(path) } else { None };
        let (message, code) = (self.to_string(), self.class().1);
        json!({"error": {"message": message, "type": self.kind(), "param": param, "code": code}})
    }

    pub fn anthropic(&self) -> Value {
        let message = match self {
            Self::Overflow { tokens, context } => {
                format!("prompt is too long: {tokens} tokens > {context} maximum")
            }
            _ => self.to_string(),
        };
        json!({"type": "error", "error": {"type": self.kind(), "message": message}})
    }

    /// The whole response, in the dialect of the route at `uri`.
    pub fn respond(&self, uri: &Uri) -> Response {
        self.log();
        let error = if uri.path().starts_with(MESSAGES) { self.anthropic() } else { self.openai() };
        let mut response = body::respond(&error);
        *response.status_mut() = self.class().0;
        let advice = match self {
            Self::QueueFull | Self::Loading => Some((header::RETRY_AFTER, "1")),
            Self::WrongKey => Some((header::WWW_AUTHENTICATE, "Bearer")),
            _ => None,
        };
        let advice = advice.map(|(name, value)| (name, HeaderValue::from_static(value)));
        response.headers_mut().extend(advice);
        response
    }

    /// The message of a bad request is left out, since it may quote the prompt.
    pub fn log(&self) {
        let (status, code) = self.class();
        match self {
            // Whatever waits for the model asks many times.
            Self::Loading => {}
            Self::Down(_) | Self::Engine(_) | Self::Panicked => tracing::error!("{self}"),
            _ => tracing::warn!(status = status.as_u16(), code, "refused"),
        }
    }
}
