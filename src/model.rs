//! A model, before and after its weights are loaded.

use std::{panic::resume_unwind, thread};

use volano_chat::{Chat, Codec, ImageError, Reply, Request};
use volano_checkpoint::{Checkpoint, Text};
use volano_cpu::Cpu;
use volano_engine::{Engine, Gallery, Limits, Plan, Scheduler, Statistics};
use volano_models::Vision;
use volano_program::{Device, Program, Tower};

use crate::builder::Listener;
use crate::speculation::check_tokens;
use crate::{Builder, Error, Progress, Speculation};

/// A running model. Clones share it, and it is unloaded with its last clone or [`Reply`].
#[derive(Clone)]
pub struct Model {
    chat: Chat,
    device: String,
    plan: Plan,
}

impl Model {
    /// Starts from a hub name (`org/repo`, or `org/repo:Q4_K_M` for a GGUF), a folder or a GGUF file.
    pub fn builder(model: impl Into<String>) -> Builder {
        Builder::new(model.into())
    }

    /// Queues a request, and returns without waiting for the model. It applies the template,
    /// tokenizes, decodes new images and compiles a grammar on this thread first.
    ///
    /// # Errors
    /// [`Error::Request`], whose [`refusal`](crate::RequestError::refusal) says what to do about it.
    pub fn submit(&self, request: &Request) -> Result<Reply, Error> {
        Ok(self.chat.submit(request)?)
    }

    /// Its tokenizer, chat template and sampling defaults.
    pub fn codec(&self) -> &Codec {
        self.chat.codec()
    }

    /// The name of the device that it runs on.
    pub fn device(&self) -> &str {
        &self.device
    }

    /// How it uses that device's memory.
    pub fn plan(&self) -> &Plan {
        &self.plan
    }

    /// Its load now, and its totals since it was loaded.
    pub fn statistics(&self) -> Statistics {
        self.chat.engine().statistics()
    }
}

/// Lets a [`crate::server::Server`] take a model.
impl From<Model> for Chat {
    fn from(model: Model) -> Self {
        model.chat
    }
}

/// How a model sees images, or why it does not.
type Sight<'a> = Result<&'a Vision, ImageError>;

/// A model whose files are checked and whose device is chosen, with no weights loaded.
pub struct Opened {
    pub(crate) device: Box<dyn Device>,
    pub(crate) checkpoint: Checkpoint,
    pub(crate) draft: Option<Checkpoint>,
    pub(crate) model: volano_models::Model,
    /// The model's, with its drafter.
    pub(crate) program: Program,
    pub(crate) vision: Result<Vision, ImageError>,
    /// Whether loading is to fail if images cannot be read.
    pub(crate) needs_vision: bool,
    pub(crate) speculation: Speculation,
    pub(crate) limits: Limits,
    pub(crate) queue: Option<usize>,
    pub(crate) progress: Listener,
}

impl Opened {
    /// The name of the device that it will run on.
    pub fn device(&self) -> String {
        self.device.name()
    }

    /// Its files.
    pub fn checkpoint(&self) -> &Checkpoint {
        &self.checkpoint
    }

    /// Its family, such as `llama`.
    pub fn family(&self) -> &'static str {
        self.model.family
    }

    /// The longest sequence that it was trained for.
    pub fn longest_context(&self) -> usize {
        self.model.context
    }

    /// The weights of its text model, with tied ones counted once.
    pub fn parameters(&self) -> usize {
        self.model.parameters
    }

    /// Its forward pass.
    pub fn program(&self) -> &Program {
        &self.program
    }

    /// Where its drafts will come from. This is never [`Speculation::Auto`].
    pub fn speculation(&self) -> Speculation {
        Speculation::of(&self.program)
    }

    /// How it would use the memory that the device has free now.
    pub fn plan(&self) -> Result<Plan, Error> {
        Ok(self.fit()?.0)
    }

    /// Builds its tokenizer and template, which tell what a request costs and whether it is sound.
    pub fn codec(&self) -> Result<Codec, Error> {
        self.codec_for(&self.checkpoint.text()?, self.fit()?.1)
    }

    /// Loads the weights and the tokenizer side by side, and starts the engine.
    pub fn load(&self) -> Result<Model, Error> {
        let (plan, vision) = self.fit()?;
        let text = self.checkpoint.text()?;
        // Tokens that differ are found before anyone has waited for the weights.
        let mut checked = None;
        if let Some(draft) = &self.draft {
            let own = checked.insert(self.codec_for(&text, vision.clone())?);
            let draft = Codec::new(&draft.text()?)?;
            check_tokens([own.tokenizer(), draft.tokenizer()], self.program.vocabulary())?;
        }
        let tower = vision.clone().ok().map(|vision| &vision.tower);
        thread::scope(|scope| {
            let build = move || checked.map_or_else(|| self.codec_for(&text, vision), Ok);
            let codec = thread::Builder::new().spawn_scoped(scope, build);
            let codec = codec.map_err(Error::Thread)?;
            let mut scheduler = self.schedule(&self.program, &plan)?;
            if let Some(tower) = tower {
                let progress = |stage| (self.progress)(Progress::Load(stage));
                let gallery = Gallery::spawn(self.device.load_tower(tower, &progress)?, tower);
                scheduler = scheduler.with_gallery(gallery.map_err(Error::Thread)?);
            }
            let engine = Engine::spawn(scheduler).map_err(Error::Thread)?;
            let engine = engine.with_queue_limit(self.queue.unwrap_or(Engine::QUEUE_LIMIT));
            let codec = codec.join().unwrap_or_else(|panic| resume_unwind(panic))?;
            Ok(Model { chat: Chat::new(codec, engine), device: self.device(), plan })
        })
    }

    /// The plan, and the tower that is part of it. One that nobody asked for gives way to text.
    fn fit(&self) -> Result<(Plan, Sight<'_>), Error> {
        let plan = |tower| self.plan_with(&self.program, tower, &self.limits);
        let cause = match &self.vision {
            Ok(vision) => match plan(Some(&vision.tower)) {
                Ok(with) if self.needs_vision || !with.is_tighter_than(&plan(None)?) => {
                    return Ok((with, Ok(vision)));
                }
                Err(error) if self.needs_vision => return Err(error),
                _ => ImageError::Unavailable(
                    "its vision tower does not fit in memory beside the text; to insist, pass \
                     --image-tokens, as low as will do"
                        .into(),
                ),
            },
            Err(cause) if self.needs_vision => return Err(cause.clone().into()),
            Err(cause) => cause.clone(),
        };
        Ok((plan(None)?, Err(cause)))
    }

    fn codec_for(&self, text: &Text, vision: Sight<'_>) -> Result<Codec, Error> {
        let codec = Codec::new(text)?;
        let codec = match vision {
            Ok(Vision { tower, format }) => codec.with_images(format.clone(), tower.tiling()),
            Err(cause) => codec.without_images(cause),
        };
        if self.needs_vision {
            codec.check_vision()?;
        }
        Ok(codec)
    }

    pub(crate) fn plan_with(
        &self,
        program: &Program,
        tower: Option<&Tower>,
        limits: &Limits,
    ) -> Result<Plan, Error> {
        // A fifth of the host's memory is left to the tokenizer, the readers and other programs.
        let free = || Some(Cpu::new(None).free_memory().ok()? / 5 * 4);
        let limits = Limits { host_memory: limits.host_memory.or_else(free), ..*limits };
        Ok(Plan::new(&*self.device, program, tower, self.model.context, &limits)?)
    }

    pub(crate) fn schedule(&self, program: &Program, plan: &Plan) -> Result<Scheduler, Error> {
        let progress = |stage| (self.progress)(Progress::Load(stage));
        Ok(Scheduler::load(&*self.device, program, &plan.capacity, &progress)?)
    }
}
