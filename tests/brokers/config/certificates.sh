#!/bin/sh
# Fills the folder $1 with test certificates, unless it has them already.
set -eu
cd "$1"
[ -f server.p12 ] && exit

# A configuration of our own, because the system's adds CA extensions to everything.
cat > openssl.cnf <<END
[req]
distinguished_name = name
[name]
[ca]
basicConstraints = critical, CA:true
keyUsage = critical, keyCertSign, cRLSign
subjectKeyIdentifier = hash
[server]
# No "localhost", so that tests can provoke a host-name mismatch.
subjectAltName = IP:127.0.0.1
extendedKeyUsage = serverAuth
authorityKeyIdentifier = keyid
[client]
extendedKeyUsage = clientAuth
authorityKeyIdentifier = keyid
END

request() {
    name=$1
    shift
    openssl ecparam -genkey -noout -name prime256v1 | openssl pkey -out "$name.key"
    openssl req -new -config openssl.cnf -key "$name.key" -subj "/CN=queue-bridge test $name" "$@"
}

for name in ca other-ca; do
    request $name -x509 -days 365 -extensions ca -out $name.pem
done
for name in server client; do
    request $name | openssl x509 -req -days 365 -CA ca.pem -CAkey ca.key -CAcreateserial \
        -extfile openssl.cnf -extensions $name -out $name.pem
done
openssl pkcs12 -export -in server.pem -inkey server.key -passout pass:keystore -out server.p12

# Brokers in containers run as other users.
chmod 755 .
chmod 644 server.*
