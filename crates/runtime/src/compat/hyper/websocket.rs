//! Showing a service a WebSocket over HTTP/2 (RFC 8441) as one over HTTP/1.1, so that a route for `GET` serves both.

use hyper::ext::Protocol;
use hyper::header::{
    CONNECTION, HOST, HeaderValue, SEC_WEBSOCKET_ACCEPT, SEC_WEBSOCKET_KEY, UPGRADE,
};
use hyper::{Method, Request, Response, StatusCode, Version};

/// Any 16 bytes in Base64 will do, since the client never sees the answer to it.
const KEY: HeaderValue = HeaderValue::from_static("AAAAAAAAAAAAAAAAAAAAAA==");

/// Returns whether `request` asks for a WebSocket, and so has been changed.
pub(super) fn to_http1<B>(request: &mut Request<B>) -> bool {
    let is_websocket = request
        .extensions()
        .get::<Protocol>()
        .is_some_and(|it| it.as_str().eq_ignore_ascii_case("websocket"));
    if is_websocket {
        (*request.method_mut(), *request.version_mut()) = (Method::GET, Version::HTTP_11);
        let host = request.uri().authority().and_then(|it| Some((HOST, it.as_str().parse().ok()?)));
        let [upgrade, websocket] = ["upgrade", "websocket"].map(HeaderValue::from_static);
        request.headers_mut().extend(
            [(CONNECTION, upgrade), (UPGRADE, websocket), (SEC_WEBSOCKET_KEY, KEY)]
                .into_iter()
                .chain(host),
        );
    }
    is_websocket
}

pub(super) fn to_http2<B>(response: &mut Response<B>) {
    if response.status() == StatusCode::SWITCHING_PROTOCOLS {
        *response.status_mut() = StatusCode::OK;
        [CONNECTION, UPGRADE, SEC_WEBSOCKET_ACCEPT]
            .iter()
            .for_each(|name| drop(response.headers_mut().remove(name)));
    }
}
