//! What the server does around each call of its service. It answers 503 to the requests that [`admit`](crate::admit) refuses, or that take too long, and 431 to those whose heads are too large.

use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Context, Poll};
use std::time::Duration;

use hyper::body::{Body, Frame, Incoming, SizeHint};
use hyper::service::Service;
use hyper::{Method, Request, Response, StatusCode, Version};

use super::activity::{Activity, Working};
use super::link::Link;
use super::websocket;
use crate::time::{self, Sleep};

pub(super) struct Admitting<S> {
    pub(super) service: S,
    pub(super) timeout: Option<Duration>,
    pub(super) max_header_bytes: Option<u32>,
    pub(super) link: Arc<Link>,
}

impl<B, S: Service<Request<Incoming>, Response = Response<B>>> Service<Request<Incoming>>
    for Admitting<S>
{
    type Response = Response<MaybeBody<B>>;
    type Error = S::Error;
    type Future = Admission<S::Future>;

    fn call(&self, mut request: Request<Incoming>) -> Self::Future {
        let is_http1 = request.version() < Version::HTTP_2;
        self.link.awaits_body.store(is_http1 && !request.body().is_end_stream(), Relaxed);
        // hyper checks its limit only between reads.
        let is_too_large = is_http1
            && self.max_header_bytes.is_some_and(|most| head_bytes(&request) > most as usize);
        let activity = &self.link.activity;
        let is_tunnel = request.method() == Method::CONNECT;
        if is_tunnel {
            activity.note_tunnel();
        }
        let is_websocket = is_tunnel && websocket::to_http1(&mut request);
        let working = Working::on(activity);
        let limit = self.timeout.map(time::sleep);
        Admission {
            response: self.service.call(request),
            is_too_large,
            is_websocket,
            is_admitted: false,
            limit,
            working,
        }
    }
}

/// As it is usually written.
fn head_bytes(request: &Request<Incoming>) -> usize {
    let target = request.uri().path_and_query().map_or(0, |it| it.as_str().len());
    let fields = request
        .headers()
        .iter()
        .map(|(name, value)| name.as_str().len() + value.len() + ": \r\n".len());
    request.method().as_str().len() + target + "  HTTP/1.1\r\n\r\n".len() + fields.sum::<usize>()
}

pin_project_lite::pin_project! {
    /// It asks at its first poll, which under HTTP/2 comes after a wait in the run queue. The tower
    /// service is not called before then.
    pub(super) struct Admission<F> {
        #[pin]
        response: F,
        is_too_large: bool,
        is_websocket: bool,
        is_admitted: bool,
        limit: Option<Sleep>,
        working: Option<Working>,
    }
}

impl<B, E, F: Future<Output = Result<Response<B>, E>>> Future for Admission<F> {
    type Output = Result<Response<MaybeBody<B>>, E>;

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let this = self.project();
        if *this.is_too_large {
            return Poll::Ready(Ok(MaybeBody::only(StatusCode::REQUEST_HEADER_FIELDS_TOO_LARGE)));
        } else if std::mem::replace(this.is_admitted, true) || crate::admit().is_ok() {
            let answer = this.response.poll(cx);
            if answer.is_ready()
                || this.limit.as_mut().is_none_or(|it| it.poll_deadline(cx).is_pending())
            {
                return answer.map_ok(|mut response| {
                    if *this.is_websocket {
                        websocket::to_http2(&mut response);
                    }
                    let activity = this.working.take().map(|it| it.activity());
                    response.map(|body| MaybeBody { activity, ..MaybeBody::of(body) })
                });
            }
        }
        Poll::Ready(Ok(MaybeBody::only(StatusCode::SERVICE_UNAVAILABLE)))
    }
}

pin_project_lite::pin_project! {
    /// A handler's body, or none if the answer was given for it.
    pub struct MaybeBody<B> {
        #[pin]
        body: Option<B>,
        activity: Option<Arc<Activity>>,
        working: Option<Working>,
    }
}

impl<B> MaybeBody<B> {
    pub(super) fn of(body: B) -> MaybeBody<B> {
        MaybeBody { body: Some(body), activity: None, working: None }
    }

    pub(super) fn only(status: StatusCode) -> Response<MaybeBody<B>> {
        let mut response = Response::new(MaybeBody { body: None, activity: None, working: None });
        *response.status_mut() = status;
        response
    }
}

impl<B: Body> Body for MaybeBody<B> {
    type Data = B::Data;
    type Error = B::Error;

    fn poll_frame(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<B::Data>, B::Error>>> {
        let this = self.project();
        let frame = this.body.as_pin_mut().map_or(Poll::Ready(None), |body| body.poll_frame(cx));
        *this.working = this.activity.as_ref().filter(|_| frame.is_pending()).and_then(Working::on);
        frame
    }

    fn is_end_stream(&self) -> bool {
        self.body.as_ref().is_none_or(Body::is_end_stream)
    }

    fn size_hint(&self) -> SizeHint {
        self.body.as_ref().map_or(SizeHint::with_exact(0), Body::size_hint)
    }
}
