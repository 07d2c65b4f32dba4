//! A model before its weights are loaded: what it is, how it would fit, and the load itself.

use std::{panic::resume_unwind, thread};

use volano_chat::{Chat, Codec, ImageError};
use volano_checkpoint::{Checkpoint, Text};
use volano_cpu::Cpu;
use volano_engine::{Engine, Gallery, Limits, Plan, Scheduler};
use volano_models::Vision;
use volano_program::{Device, Encoder, Program, Tower};

use crate::builder::{Listener, Settings};
use crate::speculation::check_tokens;
use crate::{Builder, Error, Model, Progress, Speculation};

const CRAMPED: &str = "its vision tower does not fit in memory beside the text; to insist, pass \
                       --image-tokens, as low as will do";

/// Beside fewer weights in the same memory, what building a tokenizer throws away would show.
const MANY_PARAMETERS: usize = 3_000_000_000;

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
    pub(crate) settings: Settings,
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
        // Only the template tells whether a tower is of use, and a config alone has none.
        if self.vision.is_ok()
            && let Ok((_, plan, _)) = self.prepare()
        {
            return Ok(plan);
        }
        Ok(self.fit(self.sight())?.0)
    }

    /// Builds its tokenizer and template, which tell what a request costs and whether it is sound.
    pub fn codec(&self) -> Result<Codec, Error> {
        Ok(self.prepare()?.0)
    }

    /// Loads the tokenizer and the weights, side by side where it can, and starts the engine.
    pub fn load(&self) -> Result<Model, Error> {
        let is_cramped = self.device.is_host() && self.model.parameters < MANY_PARAMETERS;
        // Only the tokenizer tells whether a tower or a draft model is worth loading.
        if is_cramped || self.vision.is_ok() || self.draft.is_some() {
            return self.load_checked(|_, _| Ok(()));
        }
        let (text, plan) = (self.checkpoint.text()?, self.plan()?);
        thread::scope(|scope| {
            let builder = thread::Builder::new().spawn_scoped(scope, move || self.codec_of(&text));
            let builder = builder.map_err(Error::Thread)?;
            let scheduler = self.schedule(&self.program, &plan)?;
            let codec = builder.join().unwrap_or_else(|panic| resume_unwind(panic))?;
            self.start(codec, scheduler, plan)
        })
    }

    /// Like [`Self::load`], but builds the tokenizer first, and loads the weights only if `check`
    /// passes. So a request that will be refused need not wait for them.
    pub fn load_checked<E: From<Error>>(
        &self,
        check: impl FnOnce(&Codec, &Plan) -> Result<(), E>,
    ) -> Result<Model, E> {
        let (codec, plan, tower) = self.prepare()?;
        if let Some(draft) = &self.draft {
            check_tokens(codec.tokenizer(), draft, self.program.vocabulary())?;
        }
        check(&codec, &plan)?;
        let mut scheduler = self.schedule(&self.program, &plan)?;
        if let Some(tower) = tower {
            let gallery = Gallery::spawn(self.load_tower(tower)?, tower).map_err(Error::Thread)?;
            scheduler = scheduler.with_gallery(gallery);
        }
        Ok(self.start(codec, scheduler, plan)?)
    }

    fn start(&self, codec: Codec, scheduler: Scheduler, plan: Plan) -> Result<Model, Error> {
        let engine = Engine::spawn(scheduler).map_err(Error::Thread)?;
        let engine = engine.with_queue_limit(self.settings.queue.unwrap_or(Engine::QUEUE_LIMIT));
        Ok(Model { chat: Chat::new(codec, engine), device: self.device(), plan })
    }

    /// All but the weights. The tower is left out if the template cannot show an image.
    fn prepare(&self) -> Result<(Codec, Plan, Option<&Tower>), Error> {
        let codec = self.codec_of(&self.checkpoint.text()?)?;
        Ok(match self.fit(codec.check_vision().and(self.sight()))? {
            (plan, Ok(vision)) => (codec, plan, Some(&vision.tower)),
            (plan, Err(cause)) => (codec.without_images(cause), plan, None),
        })
    }

    fn codec_of(&self, text: &Text) -> Result<Codec, Error> {
        let codec = Codec::new(text)?;
        Ok(match self.sight() {
            Ok(Vision { tower, format }) => codec.with_images(format.clone(), tower.tiling()),
            Err(cause) => codec.without_images(cause),
        })
    }

    fn sight(&self) -> Sight<'_> {
        self.vision.as_ref().map_err(Clone::clone)
    }

    /// The plan, and the tower that is part of it. One that nobody asked for gives way to text.
    fn fit<'a>(&self, sight: Sight<'a>) -> Result<(Plan, Sight<'a>), Error> {
        let (limits, needs_vision) = (self.limits(), self.settings.needs_vision());
        let plan = |tower| self.plan_with(&self.program, tower, &limits);
        let vision = match sight {
            Ok(vision) => vision,
            Err(cause) if needs_vision => return Err(cause.into()),
            Err(cause) => return Ok((plan(None)?, Err(cause))),
        };
        if needs_vision {
            return Ok((plan(Some(&vision.tower))?, Ok(vision)));
        }
        let without = plan(None)?;
        Ok(match plan(Some(&vision.tower)) {
            Ok(with) if !with.is_tighter_than(&without) => (with, Ok(vision)),
            _ => (without, Err(ImageError::Unavailable(CRAMPED.into()))),
        })
    }

    /// Unasked, a fifth of the host's memory is left to the tokenizer, readers and other programs.
    pub(crate) fn limits(&self) -> Limits {
        let (asked, free) = (self.settings.limits, || Cpu::new(None).free_memory().ok());
        Limits { host_memory: asked.host_memory.or_else(|| Some(free()? / 5 * 4)), ..asked }
    }

    pub(crate) fn plan_with(
        &self,
        program: &Program,
        tower: Option<&Tower>,
        limits: &Limits,
    ) -> Result<Plan, Error> {
        Ok(Plan::new(&*self.device, program, tower, self.model.context, limits)?)
    }

    pub(crate) fn schedule(&self, program: &Program, plan: &Plan) -> Result<Scheduler, Error> {
        let progress = |stage| (self.progress)(Progress::Load(stage));
        Ok(Scheduler::load(&*self.device, program, &plan.capacity, &progress)?)
    }

    pub(crate) fn load_tower(&self, tower: &Tower) -> Result<Box<dyn Encoder>, Error> {
        if let Some(file) = self.checkpoint.projector()? {
            (self.progress)(Progress::Projector(file.path().to_owned()));
        }
        Ok(self.device.load_tower(tower, &|stage| (self.progress)(Progress::Load(stage)))?)
    }
}

/// The tower for images of at most `tokens`, or why there will be none.
pub(crate) fn choose_vision(
    model: &volano_models::Model,
    tokens: Option<usize>,
    device: &dyn Device,
) -> Result<Vision, ImageError> {
    let unavailable = |cause: &dyn ToString| ImageError::Unavailable(cause.to_string());
    let vision = model.vision.as_ref().ok_or(ImageError::TextOnly)?;
    if tokens == Some(0) {
        return Err(unavailable(&"--image-tokens 0 has switched them off"));
    }
    let Vision { tower, format } = vision.clone().map_err(|cause| unavailable(&cause))?;
    let tower = tower.limited(tokens.unwrap_or(Builder::IMAGE_TOKENS));
    device.tower_footprint(&tower).map_err(|cause| unavailable(&cause))?;
    Ok(Vision { tower, format })
}
