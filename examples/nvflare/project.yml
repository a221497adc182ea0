api_version: 3
name: study
description: A server, three sites and a researcher who submits jobs

participants:
  # The server's name is its host name.
  - {name: localhost, type: server, org: coordinator, fed_learn_port: 8002}
  - {name: lead@example.org, type: admin, org: coordinator, role: lead}
  - {name: north, type: client, org: north}
  - {name: east, type: client, org: east}
  - {name: west, type: client, org: west}

builders:
  - path: nvflare.lighter.impl.workspace.WorkspaceBuilder
  - path: nvflare.lighter.impl.static_file.StaticFileBuilder
  - path: nvflare.lighter.impl.cert.CertBuilder
  - path: nvflare.lighter.impl.signature.SignatureBuilder
