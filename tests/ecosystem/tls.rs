//! rustls, in blocking style on one side and through tokio's traits on the other.

use std::io::{Read, Write};
use std::sync::Arc;

use arachne::net::{TcpListener, TcpStream};
use rustls::pki_types::PrivatePkcs8KeyDer;
use rustls::{ClientConfig, ClientConnection, RootCertStore, ServerConfig, StreamOwned};
use tokio::io::AsyncWriteExt;

/// It lacks post-quantum ciphers, which a test does not miss, and builds far sooner than the default.
fn ring() -> Arc<rustls::crypto::CryptoProvider> {
    #[allow(deprecated)]
    Arc::new(rustls::crypto::ring::default_provider())
}

/// The settings of a server for `localhost`, and the certificate that a client must trust.
pub(crate) fn server_config() -> (ServerConfig, rcgen::Certificate) {
    let identity = rcgen::generate_simple_self_signed(["localhost".to_owned()]).unwrap();
    let key = PrivatePkcs8KeyDer::from(identity.signing_key.serialize_der());
    let server = ServerConfig::builder_with_provider(ring());
    let server = server.with_safe_default_protocol_versions().unwrap().with_no_client_auth();
    (server.with_single_cert(vec![identity.cert.der().clone()], key.into()).unwrap(), identity.cert)
}

pub(crate) fn client_config(certificate: &rcgen::Certificate) -> Arc<ClientConfig> {
    let mut roots = RootCertStore::empty();
    roots.add(certificate.der().clone()).unwrap();
    let client = ClientConfig::builder_with_provider(ring()).with_safe_default_protocol_versions();
    Arc::new(client.unwrap().with_root_certificates(roots).with_no_client_auth())
}

#[test]
fn a_blocking_client_talks_to_a_task_over_tls() {
    let (server, certificate) = server_config();
    support::fixed(1).run(|| {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let stream = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
        let echo = arachne::task::spawn(async move {
            let (stream, _) = listener.accept_async().await?;
            let stream = tokio_rustls::TlsAcceptor::from(Arc::new(server)).accept(stream).await?;
            let (mut reader, mut writer) = tokio::io::split(stream);
            let count = tokio::io::copy(&mut reader, &mut writer).await?;
            writer.shutdown().await.map(|()| count)
        });
        let session =
            ClientConnection::new(client_config(&certificate), "localhost".try_into().unwrap());
        let mut stream = StreamOwned::new(session.unwrap(), stream);
        for round in 0..20 {
            let (sent, mut received) = ([round; 20_000], [0; 20_000]);
            stream.write_all(&sent).and_then(|()| stream.read_exact(&mut received)).unwrap();
            assert!(received == sent);
        }
        stream.conn.send_close_notify();
        assert_eq!(stream.flush().and_then(|()| stream.read(&mut [0])).unwrap(), 0);
        assert_eq!(arachne::wait(echo).unwrap().unwrap(), 400_000);
    });
}
