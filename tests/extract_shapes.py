"""A row or two of each table, in the shapes that common record systems export. No patient here is real."""

OWN_NAMES = {
    "patients": "MRN,DOB,Gender,Zip Code\n001,1980-05-17,F,02134\n",
    "visits": (
        "MRN,Visit No,Arrival Time,Departure Time,Visit Type\n001,v1,2020-01-01 10:00,2020-01-03 10:00,Inpatient\n"
    ),
    "labs_2020": (
        "MRN,Collected,Result Time,Test,Result,Units\n001,2020-01-01 11:00,2020-01-01 13:00,Glucose,90,mg/dL\n"
    ),
    "labs_2021": (
        "MRN,Collected,Result Time,Test,Result,Units\n001,2021-01-01 11:00,2021-01-01 12:00,Glucose,5,mmol/L\n"
    ),
    "vitals": "MRN,Taken At,HR,BP\n001,2020-01-01 10:30,80,120/80\n001,2020-01-01 12:30,,\n",
    "dx": "MRN,Visit No,Date,ICD10\n001,v1,2020-01-01,i10\n",
    "documents": "MRN,Written At,Category,Body\n001,2020-01-03 09:00,Discharge Letter,Went home.\n",
}

CLARITY = {
    "PATIENT": """
        PAT_ID,PAT_MRN_ID,PAT_NAME,BIRTH_DATE,SEX_C,ZIP,DEATH_DATE
        Z71,0090417,"QUILL,ROSA",1981-04-23,1,02139,NULL
    """,
    "PATIENT_RACE": "PAT_ID,LINE,RACE_NAME\nZ71,1,White\n",
    "PAT_ENC": """
        PAT_ID,PAT_ENC_CSN_ID,CONTACT_DATE,ENC_TYPE_NAME,APPT_STATUS_NAME,HOSP_ADMSN_TIME,HOSP_DISCHRG_TIME
        Z71,8801,2021-03-01,Emergency,NULL,2021-03-01 08:00:00,2021-03-01 15:00:00
        Z71,8802,2021-04-01,Office Visit,No Show,NULL,NULL
        Z71,8803,2021-05-01,Office Visit,Completed,NULL,NULL
    """,
    "PAT_ENC_DX": "PAT_ID,PAT_ENC_CSN_ID,CONTACT_DATE,DX_ID,CURRENT_ICD10_LIST\nZ71,8801,2021-03-01,4019,J18.9\n",
    "PAT_ENC_RSN_VISIT": "PAT_ID,PAT_ENC_CSN_ID,LINE,CONTACT_DATE,REASON_VISIT_NAME\nZ71,8801,1,2021-03-01,COUGH\n",
    "PROBLEM_LIST": """
        PROBLEM_LIST_ID,PAT_ID,CURRENT_ICD10_LIST,NOTED_DATE,DATE_OF_ENTRY,RESOLVED_DATE
        55,Z71,J45.909,2015-01-01,2021-05-01,NULL
    """,
    "ORDER_RESULTS": """
        ORDER_PROC_ID,PAT_ID,COMPONENT_ID,COMPONENT_NAME,ORD_VALUE,ORD_NUM_VALUE,SPECIMN_TAKEN_TIME,RESULT_TIME
        66,Z71,1510,SODIUM,139,139,2021-03-01 09:00:00,2021-03-01 10:10:00
    """,
    "PAT_MERGE_HISTORY": "PAT_ID,PATIENT_MRG_HIST,MERGE_DATE\nZ71,Z971,2020-06-01\n",
    "PATIENT_FYI_FLAGS": "PAT_ID,FLAG_TYPE_NAME,ACCT_NOTE_INSTANT\nZ71,Confidential Patient,2021-06-01\n",
    "Advocacy intakes": "MRN,Intake Date,Referred By\n90417,2021-06-01,Social work\n",
}

PCORNET = {
    "DEMOGRAPHIC": "PATID,BIRTH_DATE,BIRTH_TIME,SEX,HISPANIC,RACE\n71,1981-04-23,04:10,F,N,05\n",
    "ENROLLMENT": "PATID,ENR_START_DATE,ENR_END_DATE,CHART,ENR_BASIS\n71,2019-01-01,2022-01-01,Y,I\n",
    "ENCOUNTER": """
        PATID,ENCOUNTERID,ADMIT_DATE,ADMIT_TIME,DISCHARGE_DATE,ENC_TYPE,DISCHARGE_STATUS,DRG
        71,8801,2021-03-01,08:00,2021-03-05,IP,HO,193
    """,
    "DIAGNOSIS": "DIAGNOSISID,PATID,ENCOUNTERID,ENC_TYPE,ADMIT_DATE,DX,DX_TYPE\n1,71,8801,IP,2021-03-01,J18.9,10\n",
    "LAB_RESULT_CM": """
        LAB_RESULT_CM_ID,PATID,LAB_LOINC,LAB_ORDER_DATE,SPECIMEN_DATE,SPECIMEN_TIME,RESULT_DATE,RESULT_TIME,RESULT_NUM
        1,71,2823-3,2021-03-01,2021-03-01,09:00,2021-03-02,10:00,4.1
    """,
    "VITAL": "VITALID,PATID,MEASURE_DATE,MEASURE_TIME,HT,SYSTOLIC,SMOKING\n1,71,2021-03-01,08:10,66,131,04\n",
    "PRESCRIBING": "PRESCRIBINGID,PATID,RX_ORDER_DATE,RX_END_DATE,RX_QUANTITY,RXNORM_CUI\n1,71,2021-03-01,,30,308182\n",
    "DEATH": "PATID,DEATH_DATE,DEATH_SOURCE\n71,2022-02-02,L\n",
}

I2B2 = {
    "patient_dimension": "PATIENT_NUM,VITAL_STATUS_CD,BIRTH_DATE,SEX_CD,RACE_CD\n71,N,1981-04-23,F,white\n",
    "visit_dimension": """
        ENCOUNTER_NUM,PATIENT_NUM,START_DATE,END_DATE,INOUT_CD,LENGTH_OF_STAY
        8801,71,2021-03-01 08:00:00,2021-03-05 12:00:00,I,4
    """,
    "observation_fact": """
        ENCOUNTER_NUM,PATIENT_NUM,CONCEPT_CD,START_DATE,NVAL_NUM,END_DATE,UPDATE_DATE
        8801,71,LOINC:2823-3,2021-03-01 09:00:00,4.1,2021-03-01 09:00:00,2023-01-01
        8801,71,ICD10:J18.9,2021-03-01 08:00:00,,,2023-01-01
    """,
    "concept_dimension": "CONCEPT_PATH,CONCEPT_CD,NAME_CHAR\n/Labs/K,LOINC:2823-3,Potassium\n",
}

CERNER = {
    "PERSON": "PERSON_ID,NAME_FULL_FORMATTED,BIRTH_DT_TM,SEX_CD\n71,ROSA QUILL,1981-04-23 00:00:00,362\n",
    "ENCOUNTER": """
        ENCNTR_ID,PERSON_ID,ENCNTR_TYPE_CD,ENCNTR_TYPE_DISP,REG_DT_TM,DISCH_DT_TM,UPDT_DT_TM
        8801,71,309308,Inpatient,2021-03-01 08:00:00,2021-03-05 12:00:00,2023-01-01 01:00:00
    """,
    "CLINICAL_EVENT": """
        CLINICAL_EVENT_ID,PERSON_ID,ENCNTR_ID,EVENT_CD,RESULT_VAL,EVENT_END_DT_TM,VERIFIED_DT_TM
        1,71,8801,703501,4.1,2021-03-01 09:00:00,2021-03-01 10:10:00
    """,
}

CLAIMS = {
    "beneficiary_summary": "BENE_ID,BENE_BIRTH_DT,BENE_DEATH_DT,BENE_SEX_IDENT_CD,SP_DIABETES\nA71,19410423,,2,1\n",
    "inpatient_claims": """
        BENE_ID,CLM_ID,CLM_FROM_DT,CLM_THRU_DT,CLM_PMT_AMT,CLM_ADMSN_DT,NCH_BENE_DSCHRG_DT,ICD9_DGNS_CD_1,ICD9_DGNS_CD_2
        A71,8801,20090301,20090305,4000.00,20090301,20090305,4019,25000
    """,
    "carrier_claims": """
        BENE_ID,CLM_ID,CLM_FROM_DT,CLM_THRU_DT,ICD9_DGNS_CD_1,HCPCS_CD_1,LINE_NCH_PMT_AMT_1
        A71,8802,20090601,20090620,4280,99213,50.00
    """,
}

SYNTHEA = {
    "patients": "Id,BIRTHDATE,DEATHDATE,SSN,GENDER,ZIP,INCOME\nab-71,1981-04-23,,999-11-2222,F,02139,71.5\n",
    "encounters": """
        Id,START,STOP,PATIENT,ENCOUNTERCLASS,CODE,DESCRIPTION,TOTAL_CLAIM_COST
        ab-88,2021-03-01T08:00:00Z,2021-03-05T12:00:00Z,ab-71,inpatient,32485007,Admission,129.16
    """,
    "conditions": "START,STOP,PATIENT,ENCOUNTER,CODE,DESCRIPTION\n2021-03-01,,ab-71,ab-88,233604007,Pneumonia\n",
    "observations": """
        DATE,PATIENT,ENCOUNTER,CODE,DESCRIPTION,VALUE,UNITS,TYPE
        2021-03-01T09:00:00Z,ab-71,ab-88,2823-3,Potassium,4.1,mmol/L,numeric
    """,
    "organizations": "Id,NAME,CITY,ZIP,REVENUE\nab-5,General,Boston,02114,12.5\n",
}

REDCAP = {
    "Study_DATA_2021": """
        record_id,redcap_event_name,dob,gender,visit_date,weight_kg,sbp,smoker___1,relapse,baseline_complete
        71,baseline_arm_1,1981-04-23,2,2021-03-01,70.5,131,1,0,2
    """
}

EICU = {
    "patient": """
        patientunitstayid,gender,age,hospitaladmitoffset,dischargeweight,unitdischargeoffset,uniquepid
        14,Female,> 89,-8,45.0,3000,002-1
    """,
    "treatment": "patientunitstayid,treatmentoffset,treatmentstring,activeupondischarge\n14,65,insulin,true\n",
    "lab": "labid,patientunitstayid,labresultoffset,labname,labresult,labresultrevisedoffset\n1,14,70,sodium,139,130\n",
    "diagnosis": "diagnosisid,patientunitstayid,diagnosisoffset,diagnosisstring,icd9code\n1,14,10,pneumonia,486\n",
    "apachePatientResult": "patientunitstayid,apachescore,actualiculos\n14,61,2.1\n",
}
