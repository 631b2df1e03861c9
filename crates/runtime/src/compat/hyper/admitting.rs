//! Answering 503 to the requests that [`admit`](crate::admit) refuses, or that take too long.

use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::Duration;

use hyper::body::{Body, Frame, SizeHint};
use hyper::service::Service;
use hyper::{Response, StatusCode};

use crate::time::{self, Sleep};

pub(super) struct Admitting<S> {
    pub(super) service: S,
    pub(super) timeout: Option<Duration>,
}

impl<R, B, S: Service<R, Response = Response<B>>> Service<R> for Admitting<S> {
    type Response = Response<MaybeBody<B>>;
    type Error = S::Error;
    type Future = Admission<S::Future>;

    fn call(&self, request: R) -> Self::Future {
        let limit = self.timeout.map(time::sleep);
        Admission { response: self.service.call(request), is_admitted: false, limit }
    }
}

pin_project_lite::pin_project! {
    /// It asks at its first poll, which under HTTP/2 comes after a wait in the run queue. The tower
    /// service is not called before then.
    pub(super) struct Admission<F> {
        #[pin]
        response: F,
        is_admitted: bool,
        limit: Option<Sleep>,
    }
}

impl<B, E, F: Future<Output = Result<Response<B>, E>>> Future for Admission<F> {
    type Output = Result<Response<MaybeBody<B>>, E>;

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let this = self.project();
        if std::mem::replace(this.is_admitted, true) || crate::admit().is_ok() {
            let answer = this.response.poll(cx);
            if answer.is_ready()
                || this.limit.as_mut().is_none_or(|it| it.poll_deadline(cx).is_pending())
            {
                return answer
                    .map_ok(|response| response.map(|body| MaybeBody { body: Some(body) }));
            }
        }
        let mut refusal = Response::new(MaybeBody { body: None });
        *refusal.status_mut() = StatusCode::SERVICE_UNAVAILABLE;
        Poll::Ready(Ok(refusal))
    }
}

pin_project_lite::pin_project! {
    pub(super) struct MaybeBody<B> {
        #[pin]
        body: Option<B>,
    }
}

impl<B: Body> Body for MaybeBody<B> {
    type Data = B::Data;
    type Error = B::Error;

    fn poll_frame(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<B::Data>, B::Error>>> {
        self.project().body.as_pin_mut().map_or(Poll::Ready(None), |body| body.poll_frame(cx))
    }

    fn is_end_stream(&self) -> bool {
        self.body.as_ref().is_none_or(Body::is_end_stream)
    }

    fn size_hint(&self) -> SizeHint {
        self.body.as_ref().map_or(SizeHint::with_exact(0), Body::size_hint)
    }
}
