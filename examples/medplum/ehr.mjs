// An EHR made of Medplum's in-memory FHIR server and its CDS Hooks client. medplum_check.py runs it.
// It reads a plan as JSON from standard input, makes the plan's calls, and prints what each was answered.
import { createPrivateKey, randomUUID, sign } from 'node:crypto';
import { once } from 'node:events';
import { createServer } from 'node:http';
import { json } from 'node:stream/consumers';
import {
  MedplumClient,
  buildCdsRequest,
  getStatus,
  indexSearchParameterBundle,
  indexStructureDefinitionBundle,
} from '@medplum/core';
import { readJson } from '@medplum/definitions';
import { FhirRouter, MemoryRepository, makeSimpleRequest } from '@medplum/fhir-router';

const plan = await json(process.stdin);
const accessToken = randomUUID();
const user = { resourceType: 'Practitioner', id: '1' };

indexStructureDefinitionBundle(readJson('fhir/r4/profiles-types.json'));
indexStructureDefinitionBundle(readJson('fhir/r4/profiles-resources.json'));
indexSearchParameterBundle(readJson('fhir/r4/search-parameters.json'));
const repository = new MemoryRepository();
for (const resource of plan.resources) {
  await repository.createResource(resource);
}

const router = new FhirRouter();
let requests = 0;
const server = createServer(async (request, response) => {
  requests += 1;
  if (request.headers.authorization !== `Bearer ${accessToken}`) {
    response.writeHead(401).end();
    return;
  }
  const path = request.url.replace(/^\/fhir\//, '');
  const [outcome, resource] = await router.handleRequest(makeSimpleRequest(request.method, path), repository);
  response.writeHead(getStatus(outcome), { 'Content-Type': 'application/fhir+json' });
  response.end(JSON.stringify(resource ?? outcome));
});
await once(server.listen(plan.port, '127.0.0.1'), 'listening');

// Medplum's client does not sign its calls, so that is done here.
function signedFor(url) {
  const encoded = (value) => Buffer.from(JSON.stringify(value)).toString('base64url');
  const now = Math.floor(Date.now() / 1000);
  const claims = { iss: plan.issuer, aud: url, iat: now, exp: now + 300, jti: randomUUID() };
  const content = `${encoded({ alg: 'ES384', typ: 'JWT', kid: 'throwaway' })}.${encoded(claims)}`;
  const key = createPrivateKey({ key: plan.key, format: 'jwk' });
  const signature = sign('sha384', Buffer.from(content), { key, dsaEncoding: 'ieee-p1363' });
  return { headers: { Authorization: `Bearer ${content}.${signature.toString('base64url')}` } };
}

const baseUrl = `http://127.0.0.1:${plan.port}/`;
const cdsServicesUrl = `${plan.service}/cds-services`;
const fhir = new MedplumClient({ baseUrl, fhirUrlPath: 'fhir', accessToken });
const hooks = new MedplumClient({ baseUrl: `${plan.service}/`, cdsServicesUrl });
const { services } = await hooks.getCdsServices(signedFor(cdsServicesUrl));

const answers = [];
for (const { id, patient, prefetches } of plan.calls) {
  const service = services.find((one) => one.id === id && one.hook === 'patient-view');
  const context = { userId: `Practitioner/${user.id}`, patientId: patient };
  const call = {
    ...(await buildCdsRequest(fhir, user, prefetches ? service : { ...service, prefetch: undefined }, context)),
    fhirServer: `${baseUrl}fhir`,
    fhirAuthorization: { access_token: accessToken, token_type: 'Bearer', expires_in: 300, scope: 'user/*.read' },
  };
  const before = requests;
  const { cards } = await hooks.callCdsService(id, call, signedFor(`${cdsServicesUrl}/${id}`));
  answers.push({ hookInstance: call.hookInstance, cards: cards.length, requests: requests - before });
}
console.log(JSON.stringify(answers));
server.close();
server.closeAllConnections();
