//! Metrics under vLLM's names, which is what dashboards look for.

use std::borrow::Cow;

use prometheus_client::encoding::text::encode;
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use prometheus_client::metrics::{counter::ConstCounter, gauge::ConstGauge};
use prometheus_client::metrics::{counter::Counter, family::Family};
use prometheus_client::registry::Registry;
use volano_chat::{Finish, FinishReason};
use volano_engine::Statistics;

/// What is measured of each reply: a name, its meaning, and the value if the reply has one.
type Measure = (&'static str, &'static str, fn(&Finish) -> Option<f64>);

const MEASURES: [Measure; 6] = [
    ("time_to_first_token_seconds", "From submission to the first token", |finish| {
        Some(finish.first_token_time.as_secs_f64())
    }),
    ("e2e_request_latency_seconds", "From submission to the last token", |finish| {
        Some((finish.first_token_time + finish.decode_time).as_secs_f64())
    }),
    ("request_decode_time_seconds", "From the first token to the last", |finish| {
        Some(finish.decode_time.as_secs_f64())
    }),
    ("request_time_per_output_token_seconds", "A reply's mean time between tokens", |finish| {
        let gaps = finish.generated_tokens.saturating_sub(1);
        (gaps > 0).then(|| finish.decode_time.as_secs_f64() / gaps as f64)
    }),
    ("request_prompt_tokens", "Tokens in a prompt", |finish| Some(finish.prompt_tokens as f64)),
    ("request_generation_tokens", "Tokens in a reply", |finish| {
        Some(finish.generated_tokens as f64)
    }),
];

/// What the server counts itself. The rest comes from the engine at each scrape.
pub struct Metrics {
    model: String,
    histograms: [Histogram; MEASURES.len()],
    finished: Family<[(&'static str, &'static str); 1], Counter>,
}

impl Metrics {
    pub fn new(model: &str) -> Self {
        let histograms = MEASURES.map(|(name, ..)| {
            let least = if name.ends_with("_seconds") { 0.000_5 } else { 1.0 };
            Histogram::new(exponential_buckets(least, 2.0, 21))
        });
        Self { model: model.to_owned(), histograms, finished: Family::default() }
    }

    pub fn record(&self, finish: &Finish) {
        for ((.., measure), histogram) in MEASURES.iter().zip(&self.histograms) {
            measure(finish).into_iter().for_each(|value| histogram.observe(value));
        }
        let reason = match finish.reason {
            FinishReason::MaxTokens | FinishReason::ContextFull => "length",
            _ => "stop",
        };
        self.finished.get_or_create(&[("finished_reason", reason)]).inc();
    }

    pub fn encode(&self, engine: Statistics) -> String {
        let label = (Cow::from("model_name"), Cow::from(self.model.clone()));
        let mut registry = Registry::with_labels([label].into_iter());
        let named = |name| format!("vllm:{name}");
        for (name, help, value) in [
            ("num_requests_running", "Requests that have a slot", engine.running as f64),
            ("num_requests_waiting", "Requests that wait for a slot", engine.waiting as f64),
            ("kv_cache_usage_perc", "The share of the cache in use, from 0 to 1", engine.cache_use),
        ] {
            registry.register(named(name), help, ConstGauge::new(value));
        }
        for (name, help, total) in [
            ("prompt_tokens", "Tokens of prompts, cached ones included", engine.prompt_tokens),
            ("generation_tokens", "Tokens of replies", engine.generated_tokens),
            ("num_preemptions", "Times that a request gave up its pages", engine.preemptions),
            ("prefix_cache_queries", "Tokens looked up in the cache", engine.prefix_queries),
            ("prefix_cache_hits", "Tokens found in the cache", engine.prefix_hits),
            ("spec_decode_num_drafts", "Runs of drafts that were checked", engine.drafted_rows),
            ("spec_decode_num_draft_tokens", "Drafts that were checked", engine.draft_tokens),
            ("spec_decode_num_accepted_tokens", "Drafts that were right", engine.accepted_tokens),
        ] {
            registry.register(named(name), help, ConstCounter::new(total));
        }
        let experts = engine.experts;
        for (name, help, total) in [
            ("expert_uses", "Times that a step needed a streamed expert", experts.uses),
            ("expert_hits", "Times that the device had kept it", experts.hits),
            ("expert_prefetches", "Times that a guess had begun to read it", experts.prefetched),
            ("expert_read_bytes", "Experts read from the model's files", experts.bytes_read),
            ("expert_copied_bytes", "Experts copied from the host to a GPU", experts.bytes_copied),
        ] {
            registry.register(format!("volano:{name}"), help, ConstCounter::new(total));
        }
        registry.register(named("request_success"), "Replies that ended", self.finished.clone());
        for (&(name, help, _), histogram) in MEASURES.iter().zip(&self.histograms) {
            registry.register(named(name), help, histogram.clone());
        }
        let mut text = String::new();
        encode(&mut text, &registry).expect("a string takes any text");
        text
    }
}
