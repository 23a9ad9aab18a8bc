//! From a body to a request for the twin: the order of the steps, the lane of each, and the memory that it holds.

use std::sync::Arc;
use std::time::Instant;

use axum::http::StatusCode;
use twinfer_engine::{Grammar, Submission};

use crate::api_error::ApiError;
use crate::body::ReceivedBody;
use crate::budget::{ByteBudget, Reservation};
use crate::handle::GenerationRequest;
use crate::lane::{Interest, Lane};
use crate::media::Media;
use crate::model::ServedModel;
use crate::request::{ParsedRequest, UncompiledGrammar};
use crate::response::{ApiEndpoint, ResponseOptions};

/// A body of up to this size is parsed in a lane of its own, and so never waits for a large one.
const SMALL_BODY_BYTES: usize = 256 << 10;
/// The bodies that each lane parses at once.
const SMALL_BODIES_BYTES: u32 = 2 << 20;
const LARGE_BODIES_BYTES: u32 = 64 << 20;
/// A hostile grammar takes seconds and a gigabyte before it is refused, so few are compiled at once.
const GRAMMARS_AT_ONCE: u32 = 2;
/// The files that wait to be decoded.
const IMAGE_FILES_BYTES: u32 = 512 << 20;
/// The images that are being decoded, at their full size.
const DECODING_BYTES: u32 = 512 << 20;
/// The scaled pictures of all requests that run or wait.
const PICTURES_BYTES: u32 = 1 << 30;

/// Parses and tokenizes requests, compiles their grammars and decodes their images. Dropping one of its futures ends that work.
pub(crate) struct Preparer {
    model: Arc<ServedModel>,
    small_bodies: Lane,
    large_bodies: Lane,
    /// Each job has the size 1.
    grammars: Lane,
    decoding: Lane,
    image_files: ByteBudget,
    pictures: ByteBudget,
}

/// Why a request is prepared.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Purpose {
    Serve,
    /// A front asks what its router should be shown.
    Describe,
}

/// A route that needs only the tokenizer. It turns a body into JSON.
pub(crate) type TokenizerRoute = fn(&ServedModel, &[u8], &Interest) -> Result<String, ApiError>;

/// A request's images and videos, while they count towards the files that wait.
struct WaitingMedia {
    media: Vec<Media>,
    _reservation: Reservation,
}

impl Preparer {
    pub(crate) fn new(model: Arc<ServedModel>) -> Self {
        Self {
            model,
            small_bodies: Lane::new(SMALL_BODIES_BYTES),
            large_bodies: Lane::new(LARGE_BODIES_BYTES),
            grammars: Lane::new(GRAMMARS_AT_ONCE),
            decoding: Lane::new(DECODING_BYTES),
            image_files: ByteBudget::new(IMAGE_FILES_BYTES),
            pictures: ByteBudget::new(PICTURES_BYTES),
        }
    }

    pub(crate) async fn prepare(
        &self,
        endpoint: ApiEndpoint,
        body: ReceivedBody,
        received: Instant,
        purpose: Purpose,
    ) -> Result<(GenerationRequest, ResponseOptions), ApiError> {
        let parse = move |model: &ServedModel, bytes: &[u8], interest| {
            ParsedRequest::new(model, endpoint, bytes, received, interest)
        };
        let mut parsed = self.parse(body, parse).await?;

        let generates = purpose == Purpose::Serve && !parsed.is_prefill();
        if generates && let Some(grammar) = parsed.grammar.take() {
            let compiled = before(parsed.deadline, self.compile(grammar)).await?;
            for submission in &mut parsed.submissions {
                submission.grammar = Some(compiled.clone());
            }
        }
        let mut pictures_memory = None;
        if !parsed.media.is_empty() {
            let media = std::mem::take(&mut parsed.media);
            let attached = self.attach(&mut parsed.submissions[0], media);
            let memory = before(parsed.deadline, attached).await;
            pictures_memory = Some(memory.map_err(|error| error.for_param("messages"))?);
        }
        let (mut request, options) = parsed.finish(&self.model)?;
        // The simulator keeps no pixels.
        if !self.model.is_simulated {
            request.pictures_memory = pictures_memory;
        }
        Ok((request, options))
    }

    pub(crate) async fn answer(
        &self,
        route: TokenizerRoute,
        body: ReceivedBody,
    ) -> Result<String, ApiError> {
        self.parse(body, move |model, bytes, interest| {
            route(model, bytes, &interest)
        })
        .await
    }

    /// Runs `job` on a body, in the lane for its size.
    async fn parse<T: Send + 'static>(
        &self,
        body: ReceivedBody,
        job: impl FnOnce(&ServedModel, &[u8], Interest) -> Result<T, ApiError> + Send + 'static,
    ) -> Result<T, ApiError> {
        let size = body.bytes().len();
        let lane = if size <= SMALL_BODY_BYTES {
            &self.small_bodies
        } else {
            &self.large_bodies
        };
        let model = self.model.clone();
        lane.run(size, move |interest| job(&model, body.bytes(), interest))
            .await
    }

    async fn compile(&self, grammar: UncompiledGrammar) -> Result<Arc<dyn Grammar>, ApiError> {
        let model = self.model.clone();
        self.grammars.run(1, move |_| grammar.compile(&model)).await
    }

    /// Puts `media` into the submission, and returns the memory that its pictures take. Each picture is a job of its
    /// own, so that requests take turns.
    async fn attach(
        &self,
        submission: &mut Submission,
        media: Vec<Media>,
    ) -> Result<Reservation, ApiError> {
        let waiting = Arc::new(self.admit(media)?);
        let model = self.model.clone();
        let prompt = std::mem::take(&mut submission.prompt);
        let files = waiting.clone();
        let lay_out = move |interest: Interest| {
            let processor = model.image_processor.as_ref();
            let processor = processor.expect("images are refused without a processor");
            processor.lay_out(&prompt, &files.media, &model.tokenizer, &|| {
                interest.check()
            })
        };
        let layout = self.decoding.run(0, lay_out).await?;
        let memory = self.pictures.reserve(layout.picture_bytes()).await;

        submission.prompt = layout.tokens;
        for planned in layout.pictures {
            let bytes = planned.decoding_bytes;
            let files = waiting.clone();
            let decode =
                move |interest: Interest| planned.decode(&files.media, &|| interest.check());
            submission
                .pictures
                .push(self.decoding.run(bytes, decode).await?);
        }
        Ok(memory)
    }

    fn admit(&self, media: Vec<Media>) -> Result<WaitingMedia, ApiError> {
        let bytes = media.iter().flat_map(Media::files).map(Vec::len).sum();
        let Some(reservation) = self.image_files.try_reserve(bytes) else {
            let message = "too many images wait to be decoded; try again later";
            return Err(ApiError::new(StatusCode::TOO_MANY_REQUESTS, message));
        };
        Ok(WaitingMedia {
            media,
            _reservation: reservation,
        })
    }
}

/// Drops `work` if it has not ended by the deadline.
async fn before<T>(
    deadline: Option<Instant>,
    work: impl Future<Output = Result<T, ApiError>>,
) -> Result<T, ApiError> {
    let Some(deadline) = deadline else {
        return work.await;
    };
    let result = tokio::time::timeout_at(deadline.into(), work).await;
    result.map_err(|_| ApiError::timed_out())?
}
